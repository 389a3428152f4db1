"""What the scale search is given: the trials for each format, and a weight for each column."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantfleet_kernels.formats import FP16, GROUP_SIZES, TABLE, UE4M3_SMALLEST_NORMAL, UNSCALED, Format, Grid
from quantfleet_kernels.ggml_layout import SymbolMap, symbol_map
from quantfleet_kernels.jit import read_only

Floats = NDArray[np.float32]

LEAST_SHARE = 1e-6  # Of the largest, so that a column with no input in calibration still counts a little.


class Effort(NamedTuple):
    # One (near, far) pair for each trial: by how many codes a group's smallest and largest values overshoot
    # the two ends of the grid. Positive clips them, and negative leaves codes unused. A format without
    # offsets uses only `far`, and a `far` below minus the grid's length makes the step negative.
    overshoots: tuple[tuple[float, float], ...]
    # The best fit is seldom a scale that can be stored, so its neighbours that can are compared.
    stored_trials: int = 1  # How many.
    stored_below: float = 0.0  # How many strides under the fit the first one lies.
    stored_stride: float = 0.0  # A stride is the scale grid's spacing, or this share of the scale if larger.


def _far_end(first: float, last: float, count: int) -> tuple[tuple[float, float], ...]:
    return tuple((0.0, float(far)) for far in np.linspace(first, last, count))


def _mirrored(grid: Grid, first: float, last: float, count: int) -> tuple[tuple[float, float], ...]:
    """Trials with a negative step, which put a group's extreme on the grid's shorter side."""
    return tuple((near, grid.low - grid.high - far) for near, far in _far_end(first, last, count))


def _both_ends(first: float, last: float, count: int) -> tuple[tuple[float, float], ...]:
    """Every pair of overshoots but the four most extreme, which seldom win."""
    ends = np.linspace(first, last, count).tolist()
    return tuple((near, far) for near in ends for far in ends if not {near, far} <= {first, last})


_TABLE_ENDS = _far_end(14, -16, 6) + _mirrored(TABLE, 14, -10, 5)

EFFORTS: dict[str, Effort] = {
    "Q8_0": Effort(_far_end(0, -4, 4)),
    "Q4_0": Effort(_far_end(0.9, -1.8, 9)),
    "Q4_1": Effort(_both_ends(0.6, -0.7, 4)),
    "Q5_0": Effort(_far_end(0.8, -3, 11)),
    "Q5_1": Effort(_both_ends(0.6, -0.9, 4)),
    "Q2_K": Effort(_both_ends(0.6, -0.4, 4), stored_trials=3, stored_below=1.0),
    "Q3_K": Effort(_far_end(0.8, -1.2, 7), stored_trials=2, stored_below=0.5),
    "Q4_K": Effort(_both_ends(0.6, -0.7, 4), stored_trials=2, stored_below=0.5),
    "Q5_K": Effort(_both_ends(0.6, -0.9, 4), stored_trials=3, stored_below=1.0),
    "Q6_K": Effort(_far_end(0.3, -6, 10), stored_trials=2, stored_below=0.5),
    "IQ4_NL": Effort(_TABLE_ENDS),
    "IQ4_XS": Effort(_TABLE_ENDS, stored_trials=2, stored_below=0.5),
    "MXFP4": Effort((), stored_trials=3, stored_below=0.5),
    "NVFP4": Effort((), stored_trials=10, stored_below=2.0),
    **{f"INT4_G{size}": Effort(_far_end(1.8, -1.2, 13), 2, 0.5) for size in GROUP_SIZES},
    # A whole zero point moves the grid by up to half a step, which a rather different step may suit better.
    **{f"INT4_ASYM_G{size}": Effort(_both_ends(1.0, -0.5, 4), 13, 6.0, 0.015) for size in GROUP_SIZES},
    # Here a stored scale's neighbour moves the far end by a whole code, so only stored scales are compared.
    **{f"INT8_G{size}": Effort((), stored_trials=8, stored_below=1.0) for size in GROUP_SIZES},
    **{fmt.name: Effort(()) for fmt in UNSCALED.values()},
}

# Beside the matrix products of error feedback, a wider search costs little. These types gain from one.
FEEDBACK_EFFORTS: dict[str, Effort] = {
    **EFFORTS,
    "Q4_K": Effort(_both_ends(0.8, -0.9, 6), stored_trials=4, stored_below=1.5),
    "Q6_K": Effort(_far_end(0.5, -8, 24), stored_trials=5, stored_below=2.0),
    "IQ4_NL": Effort(_far_end(24, -28, 12) + _mirrored(TABLE, 24, -20, 12)),
}


class Search(NamedTuple):
    """A format's grids and effort, in one type, so that one compiled kernel serves every format."""

    group_size: int
    places: SymbolMap
    codes: Grid
    scales: Grid
    offsets: Grid
    has_offsets: bool
    has_block_units: bool
    has_zero_points: bool
    largest_value: float  # Values saturate at what the format can hold, so squared errors stay finite.
    smallest_scale: float
    overshoots: Floats
    stored_trials: int
    stored_below: float
    stored_stride: float


def plan_search(fmt: Format, tensor_scale: float, *, with_feedback: bool = False) -> Search:
    assert fmt.grids is not None
    grids, effort = fmt.grids, (FEEDBACK_EFFORTS if with_feedback else EFFORTS)[fmt.name]
    largest_unit = FP16.high if grids.has_block_units else 1.0
    largest_multiple = grids.scales.high * grids.codes.high
    if grids.offsets:
        largest_multiple = grids.scales.high if grids.has_zero_points else grids.offsets.high
    return Search(
        group_size=grids.group_size,
        places=symbol_map(fmt),
        codes=grids.codes,
        scales=grids.scales,
        offsets=grids.offsets or Grid(0.0, 0.0),
        has_offsets=grids.offsets is not None,
        has_block_units=grids.has_block_units,
        has_zero_points=grids.has_zero_points,
        largest_value=largest_unit * largest_multiple,
        # vLLM's Marlin reads subnormal scales as zero, but an unscaled tensor cannot do without them.
        smallest_scale=grids.scales.finest_spacing if tensor_scale == 1 else UE4M3_SMALLEST_NORMAL,
        overshoots=read_only(np.array(effort.overshoots, np.float32).reshape(-1, 2)),
        stored_trials=effort.stored_trials,
        stored_below=effort.stored_below,
        stored_stride=effort.stored_stride,
    )


class Weighting(NamedTuple):
    """Importance of any magnitude, as weights that the float32 search can sum safely."""

    columns: Floats  # [blocks, block_size]: positive, and summing to one in each group.
    groups: Floats  # [blocks, groups per block]: positive, and summing to one in each block.


def normalize_importance(importance: Floats, fmt: Format) -> Weighting:
    """Normalize importance [columns], which is not negative. Where all of it is zero, weights are even."""
    assert fmt.grids is not None
    group_size = fmt.grids.group_size
    grouped = importance.astype(np.float64).reshape(-1, fmt.block_size // group_size, group_size)
    return Weighting(shares(grouped).reshape(-1, fmt.block_size), shares(grouped.sum(axis=-1)))


def shares(amounts: NDArray[np.floating]) -> Floats:
    largest = amounts.max(axis=-1, keepdims=True)
    relative = np.maximum(amounts / np.where(largest > 0, largest, 1), LEAST_SHARE)
    return read_only((relative / relative.sum(axis=-1, keepdims=True)).astype(np.float32))
