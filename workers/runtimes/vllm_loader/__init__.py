"""Loads checkpoints with vLLM's own loader, on a machine that has none of its kernels.

This package is copied out and run by the Python of vLLM's environment, so its imports are
relative and none is of quantfleet. It leans on the internals of one version of vLLM.
"""

from dataclasses import dataclass, field

import numpy as np

SUITED_VERSION = "0.35.0"


@dataclass
class Loaded:
    """Read `unsupported` first: it means that nothing was checked, so there are no problems either."""

    problems: list[str] = field(default_factory=list)
    unsupported: str | None = None
    logits: np.ndarray | None = None  # [tokens, vocabulary] in float32.
    unrounded_logits: np.ndarray | None = None  # With activations and the KV cache left as they are.
    no_logits_because: str | None = None
