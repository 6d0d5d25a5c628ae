"""Verify and diff: two models' tensors are paired, and each pair is examined piece by piece."""
