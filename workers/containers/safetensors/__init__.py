"""Safetensors for vLLM, as compressed-tensors or ModelOpt has them."""
