"""Whole models: which tensors to pack, and streaming quantize, dequantize and verify."""
