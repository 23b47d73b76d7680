"""The transformer as the trainer runs it: its parameters, and each layer's forward and backward pass."""

from castref.train.network.transformer import Network

__all__ = ["Network"]
