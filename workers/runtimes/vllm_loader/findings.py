"""What the check of one checkpoint hands back to quantfleet."""

from dataclasses import dataclass, field

import numpy as np

LOGITS = "/logits"  # No parameter has a slash in its name.


@dataclass
class Findings:
    problems: list[str] = field(default_factory=list)
    unsupported: str | None = None
    no_logits_because: str | None = None
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
