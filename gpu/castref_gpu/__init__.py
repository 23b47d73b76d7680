"""Decodes on CUDA. Internal to castref: only the `castref` package is public."""
