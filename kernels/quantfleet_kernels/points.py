"""What every bit pattern of a grid stands for, those that our encoders never write included."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from quantfleet_kernels.formats import E2M1, E4M3, E8M0, FP16, TABLE_POINTS, UE4M3, Grid
from quantfleet_kernels.jit import kernel, read_only


def _small_floats(grid: Grid) -> NDArray[np.float64]:
    steps = round(1 / grid.relative_spacing)
    exponent, mantissa = np.divmod(np.arange(int(grid.sign_bit)), steps)
    sizes = np.ldexp((mantissa + steps * (exponent > 0)) * grid.finest_spacing, np.maximum(exponent - 1, 0))
    sizes[sizes > grid.high] = np.nan
    return np.concatenate([sizes, -sizes])


def _every_point(grid: Grid) -> NDArray[np.number]:
    if grid.is_table:
        return np.array(TABLE_POINTS)
    if grid.relative_spacing == 0:
        return np.arange(256).astype(np.int8) - np.float32(grid.bias)
    if grid == FP16:
        return np.arange(2**16, dtype=np.uint16).view(np.float16)
    # ggml doubles FP4 codes, which leaves them no negative zero, and halves their scales.
    if grid == E2M1:
        return (2 * _small_floats(grid)).astype(np.int8)
    if grid == E8M0:
        return np.ldexp(0.5, np.arange(256) - 127)
    if grid == UE4M3:  # ggml ignores the top bit, and reads 0x7F as zero.
        sizes = _small_floats(E4M3._replace(high=np.inf))[:128] / 2
        return np.concatenate([sizes[:-1], [0], sizes])
    return _small_floats(grid)


@cache
def points_of(grid: Grid) -> NDArray[np.float32]:
    """Return float32 [patterns]. FP4's codes and scales are right only as a product."""
    with np.errstate(invalid="ignore"):  # Some of float16's patterns are signalling NaNs.
        return read_only(_every_point(grid).astype(np.float32))


def grid_points(patterns: NDArray[np.unsignedinteger], grid: Grid) -> NDArray[np.float32]:
    """Return the numbers that patterns stand for. Their type must be as wide as the grid's patterns."""
    points, found = points_of(grid), np.empty(patterns.shape, np.float32)
    assert len(points) == 256**patterns.itemsize
    look_up_points(points, read_only(patterns).reshape(-1), found.reshape(-1))
    return found


@kernel
def look_up_points(
    points: NDArray[np.float32], patterns: NDArray[np.unsignedinteger], found: NDArray[np.float32]
) -> None:
    for index in range(len(patterns)):
        found[index] = points[patterns[index]]
