"""Arrays in and out: checks every argument, then runs the kernels on contiguous runs."""
