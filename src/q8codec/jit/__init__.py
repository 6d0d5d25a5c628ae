"""Vectors, programs, targets and compiling: what a kernel is written with. It knows no format."""
