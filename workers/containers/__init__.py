"""File layouts: GGUF, safetensors and importance matrices."""
