"""GGUF, safetensors and NumPy files as named tensors in byte ranges, and atomic output."""
