"""The CPU kernels, from SIMD vocabulary up to whole steps. docs/architecture.md describes the layers."""
