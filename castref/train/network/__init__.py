"""The transformer as the trainer runs it: its parameters, and each layer's forward and backward pass."""
