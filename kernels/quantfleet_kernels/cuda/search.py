"""A format's search in the shape that Triton takes: constants to compile for, and a table on the device."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from quantfleet_kernels.formats import FP16, Format, Grid
from quantfleet_kernels.search import plan_search
from quantfleet_kernels.symbols import SymbolMap, symbol_map


@dataclass(frozen=True)
class Constants:
    """All that a kernel knows of a format. Triton keys its cache on this object's repr."""

    block_size: int
    group_size: int
    codes: Grid
    scales: Grid
    offsets: Grid
    units: Grid
    has_offsets: bool
    has_block_units: bool
    has_zero_points: bool
    largest_value: float
    smallest_scale: float
    fit_trials: int
    stored_trials: int
    stored_below: float
    stored_stride: float
    places: SymbolMap


def search_on(
    device: torch.device, fmt: Format, tensor_scale: float, *, with_feedback: bool = False
) -> tuple[Constants, Tensor]:
    """Return the constants, and the overshoots as float32 [fit_trials + 1, 2]."""
    fields = plan_search(fmt, tensor_scale, with_feedback=with_feedback)._asdict()
    overshoots = fields.pop("overshoots")
    constants = Constants(
        fmt.block_size, units=FP16, fit_trials=len(overshoots), places=symbol_map(fmt), **fields
    )
    # The last trial starts from the best of the others, and ignores the row that it loads.
    return constants, _upload(device, (*overshoots.ravel().tolist(), 0.0, 0.0))


@cache  # A copy to the device waits for its queue to drain, so the sweep cannot afford one per panel.
def _upload(device: torch.device, numbers: tuple[float, ...]) -> Tensor:
    return torch.tensor(numbers, dtype=torch.float32, device=device).view(-1, 2)
