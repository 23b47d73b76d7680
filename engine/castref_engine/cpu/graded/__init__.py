"""The CPU kernels of graded matrices. `launches.py` strings them together."""
