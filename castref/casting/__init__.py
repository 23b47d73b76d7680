"""Casting: one pipeline and its stages. `pipeline.py` has them in order."""
