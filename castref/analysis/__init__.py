"""Measurements of a model: its likelihood, its sparsity and its speed."""
