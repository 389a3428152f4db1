"""Loads checkpoints with vLLM's own loader, on a machine that has none of its kernels.

This package is copied out and run by the Python of vLLM's environment, so its imports are
relative and none is of quantfleet. It leans on the internals of one version of vLLM.
"""

SUITED_VERSION = "0.35.0"
