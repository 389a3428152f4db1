"""E4M3 codes under one scale for each row. A float grid leaves a scale search nothing to gain."""

import numpy as np
from numpy.typing import NDArray

from quantfleet_kernels.fields import grid_points
from quantfleet_kernels.formats import E4M3, EITHER_HALF, Grid
from quantfleet_kernels.grids import bit_pattern, snap
from quantfleet_kernels.jit import kernel, read_only
from quantfleet_kernels.simd import LANES, load, store


def encode_fp8(weight: NDArray[np.float32]) -> NDArray[np.uint8]:
    """Return uint8 [rows, columns + 2]: the codes, then the scale."""
    peaks = np.abs(weight).max(axis=1, keepdims=True, initial=0)
    if not np.isfinite(peaks).all():
        raise ValueError("weight holds NaN or infinity, which FP8 cannot store.")
    # Half a spacing up, or a subnormal scale could round down and clip its row by a third.
    scales = _nearest(
        peaks / np.float32(E4M3.high) + np.float32(0.51 * EITHER_HALF.finest_spacing), EITHER_HALF
    )
    codes = _nearest(weight / grid_points(scales, EITHER_HALF), E4M3)
    return np.hstack([codes.astype(np.uint8), scales.view(np.uint8)])


def _nearest(values: NDArray[np.float32], grid: Grid) -> NDArray[np.uint16]:
    padded = np.pad(values.ravel(), (0, -values.size % LANES)).reshape(-1, LANES)
    patterns = np.empty(padded.shape, np.uint16)
    spell_nearest(read_only(padded), grid, patterns)
    return patterns.ravel()[: values.size].reshape(values.shape)


@kernel
def spell_nearest(values: NDArray[np.float32], grid: Grid, patterns: NDArray[np.uint16]) -> None:
    for row in range(len(values)):
        store(patterns, row, bit_pattern(snap(load(values, row), grid), grid))
