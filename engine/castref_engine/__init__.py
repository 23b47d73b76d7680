"""Loads weights and decodes on the CPU. Internal to castref: only the `castref` package is public."""
