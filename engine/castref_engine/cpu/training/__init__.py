"""The trainer's kernels over whole arrays."""
