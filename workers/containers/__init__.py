"""How runtimes want a model written. `base.Container` is the interface; GGUF and safetensors implement it."""
