"""Each block format as one value: its Construct schema and its kernels."""
