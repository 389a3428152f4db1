"""One module for each stage: what its outputs depend on, and how they are made.

The driver imports these to compute keys, so torch and numba are imported only inside `build`.
"""
