"""Triton twins of the CPU kernels. Each module mirrors the one of its name in the parent package."""
