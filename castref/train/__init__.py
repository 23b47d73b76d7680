"""The trainer: hand-written gradients, losses, optimisers, recipes and the loop."""
