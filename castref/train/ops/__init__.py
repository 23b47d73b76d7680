"""The operations that training is made of: in plain NumPy, and as each device's fused twins."""

from castref.train.ops.plain import AdamStep, Ops

__all__ = ["AdamStep", "Ops"]
