"""The CPU decoder, and the kernels of the trainer's CPU operations. docs/architecture.md describes the layers."""
