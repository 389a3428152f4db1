"""Triton twins of the CPU kernels. The modules of the parent package explain the methods."""
