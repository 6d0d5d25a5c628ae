"""GGUF, safetensors and NumPy files as sources of named tensors, and the walk over tensors."""
