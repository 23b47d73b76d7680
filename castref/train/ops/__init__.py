"""The operations that training is made of: in plain NumPy, and as each device's fused kernels."""
