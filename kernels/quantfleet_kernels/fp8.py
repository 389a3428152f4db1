"""E4M3 codes under one scale for each row. A float grid leaves a scale search nothing to gain."""

import numpy as np
from numpy.typing import NDArray

from quantfleet_kernels.codec import Codec
from quantfleet_kernels.fields import grid_points, split_rows
from quantfleet_kernels.formats import E4M3, EITHER_HALF, Grid
from quantfleet_kernels.grids import bit_pattern, snap
from quantfleet_kernels.jit import kernel, read_only
from quantfleet_kernels.simd import LANES, load, store


class Fp8Codec(Codec):
    """A packed row is the codes, then two bytes of scale."""

    def encode(self, weight: NDArray[np.float32], importance: NDArray[np.float32]) -> NDArray[np.uint8]:
        peaks = np.abs(weight).max(axis=1, keepdims=True)
        if not np.isfinite(peaks).all():
            raise ValueError("weight holds NaN or infinity, which FP8 cannot store.")
        # Subnormal scales are far apart, so they are rounded up: rounding down could clip a row by a third.
        nudge = np.float32(0.51 * EITHER_HALF.finest_spacing)
        scales = _nearest(peaks / np.float32(E4M3.high) + nudge, EITHER_HALF)
        codes = _nearest(weight / grid_points(scales, EITHER_HALF), E4M3)
        return np.hstack([codes.astype(np.uint8), scales.view(np.uint8)])

    def decode(self, packed: NDArray[np.uint8]) -> NDArray[np.float32]:
        codes, scales, _ = split_rows(packed, self.fmt)
        return grid_points(codes, E4M3) * scales


def _nearest(values: NDArray[np.float32], grid: Grid) -> NDArray[np.uint16]:
    padded = np.pad(values.ravel(), (0, -values.size % LANES)).reshape(-1, LANES)
    patterns = np.empty(padded.shape, np.uint16)
    nearest_patterns(read_only(padded), grid, patterns)
    return patterns.ravel()[: values.size].reshape(values.shape)


@kernel
def nearest_patterns(values: NDArray[np.float32], grid: Grid, patterns: NDArray[np.uint16]) -> None:
    for row in range(len(values)):
        store(patterns, row, bit_pattern(snap(load(values, row), grid), grid))
