"""The codec of eight-bit formats in which a whole row shares one scale."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from quantfleet_kernels.codec import Codec
from quantfleet_kernels.formats import EITHER_HALF, Grid, RowScale
from quantfleet_kernels.grids import bit_pattern, snap
from quantfleet_kernels.jit import kernel, read_only
from quantfleet_kernels.points import grid_points, points_of
from quantfleet_kernels.search import Floats, shares
from quantfleet_kernels.simd import LANES, load, multiply_add, splat, store

if TYPE_CHECKING:
    from torch import Tensor

_LARGEST_EXPONENT = 15  # Of float16.


class RowCodec(Codec):
    @property
    def _row(self) -> RowScale:
        assert self.fmt.row_scale is not None
        return self.fmt.row_scale

    def scales(self, weight: Floats, importance: Floats) -> Floats:
        """Return [rows, 1]: of the scales that are tried, the one with the least weighted error."""
        codes, peaks = self._row.codes, np.abs(weight).max(axis=1, keepdims=True)
        if not np.isfinite(peaks).all():
            raise ValueError(f"weight holds NaN or infinity, which {self.fmt.name} cannot store.")
        # Subnormal scales are far apart, so they are rounded up: rounding down could clip a row by a third.
        wanted = peaks / np.float32(codes.high) * np.array(self._row.trials, np.float32)
        wanted += np.float32(0.51 * EITHER_HALF.finest_spacing)
        if self._row.in_tiles:
            return np.ldexp(np.float32(1), np.frexp(wanted)[1].clip(max=_LARGEST_EXPONENT))
        trials = grid_points(nearest(wanted, EITHER_HALF), EITHER_HALF)
        errors = np.empty((*trials.shape, LANES), np.float32)
        row_errors(_in_vectors(weight), _in_vectors(shares(importance)), read_only(trials), codes, errors)
        return np.take_along_axis(trials, (errors.sum(axis=2) * trials**2).argmin(axis=1)[:, None], axis=1)

    def join(self, codes: NDArray[np.uint8], scales: Floats) -> NDArray[np.uint8]:
        return np.hstack([codes, nearest(scales, EITHER_HALF).view(np.uint8)])

    def encode(self, weight: Floats, importance: Floats) -> NDArray[np.uint8]:
        scales = self.scales(weight, importance)
        return self.join(nearest(weight / scales, self._row.codes).astype(np.uint8), scales)

    def decode(self, packed: NDArray[np.uint8]) -> Floats:
        return grid_points(packed[:, :-2], self._row.codes) * read_halves(packed[:, -2:])

    def decode_tensor(self, packed: "Tensor") -> "Tensor":
        import torch

        halves = torch.tensor(points_of(EITHER_HALF), device=packed.device)
        scales = halves[packed[:, -2].int() | (packed[:, -1].int() << 8)]
        codes = packed[:, :-2].view(torch.float8_e4m3fn if self.fmt.is_fp8 else torch.int8)
        return codes.float().mul_(scales[:, None])


def read_halves(pairs: NDArray[np.uint8]) -> Floats:
    """Return the scales [rows, n] that pairs of bytes [rows, ..., 2] stand for."""
    return grid_points(np.ascontiguousarray(pairs).view("<u2"), EITHER_HALF).reshape(len(pairs), -1)


def _in_vectors(values: Floats) -> Floats:
    """The last axis, padded with zeros and cut into [vectors, LANES]."""
    if spare := -values.shape[-1] % LANES:
        values = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, spare)])
    return read_only(values).reshape(*values.shape[:-1], -1, LANES)


def nearest(values: Floats, grid: Grid) -> NDArray[np.uint16]:
    """Return the bit patterns of the grid's nearest points."""
    patterns = np.empty((vectors := _in_vectors(values.ravel())).shape, np.uint16)
    nearest_patterns(vectors, grid, patterns)
    return patterns.ravel()[: values.size].reshape(values.shape)


@kernel
def nearest_patterns(values: Floats, grid: Grid, patterns: NDArray[np.uint16]) -> None:
    for row in range(len(values)):
        store(patterns, row, bit_pattern(snap(load(values, row), grid), grid))


@kernel
def row_errors(weight: Floats, weights: Floats, scales: Floats, codes: Grid, errors: Floats) -> None:
    """errors [rows, trials, LANES] receives weighted squared errors in steps, for the caller to add up."""
    for row in range(len(weight)):
        values = weight[row]
        for trial in range(scales.shape[1]):
            inverse, total = np.float32(1) / scales[row, trial], splat(0)
            for at in range(len(weights)):
                wanted = load(values, at) * inverse
                error = wanted - snap(wanted, codes)
                total = multiply_add(error * load(weights, at), error, total)
            store(errors[row], trial, total)
