"""A format's search in the shape that Triton takes: constants to compile for, and a table on the device."""

from dataclasses import make_dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from quantfleet_kernels.formats import FP16, Format
from quantfleet_kernels.search import Search, plan_search

# All that a kernel knows of a format. Triton keys its cache on this object's repr.
_FIELDS = ["block_size", "units", "fit_trials", *(name for name in Search._fields if name != "overshoots")]
Constants = make_dataclass("Constants", _FIELDS, frozen=True)


def search_on(
    device: torch.device, fmt: Format, tensor_scale: float, *, with_feedback: bool = False
) -> tuple[Any, Tensor]:
    """Return the Constants, and the overshoots as float32 [fit_trials + 1, 2]."""
    fields = plan_search(fmt, tensor_scale, with_feedback=with_feedback)._asdict()
    overshoots = fields.pop("overshoots")
    constants = Constants(block_size=fmt.block_size, units=FP16, fit_trials=len(overshoots), **fields)
    # The last trial starts from the best of the others, and ignores the row that it loads.
    return constants, _upload(device, (*overshoots.ravel().tolist(), 0.0, 0.0))


@cache  # A copy to the device waits for its queue to drain, so the sweep cannot afford one per panel.
def _upload(device: torch.device, numbers: tuple[float, ...]) -> Tensor:
    return torch.tensor(numbers, dtype=torch.float32, device=device).view(-1, 2)
