"""Compiles kernels, lays out their arguments, and runs them on a team of threads."""
