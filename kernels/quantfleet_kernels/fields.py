"""Takes encoded rows apart into the arrays that safetensors checkpoints keep. Nothing is rounded."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantfleet_kernels.formats import EITHER_HALF, TABLE_POINTS, Format, Grid


class Fields(NamedTuple):
    codes: NDArray[np.uint8]  # [rows, bytes]. Four-bit codes are in pairs, the even column's in the low half.
    scales: NDArray[Any]  # [rows, groups]: float32, or for NVFP4 the E4M3 bytes.
    zero_points: NDArray[np.uint8] | None = None  # [rows, groups]


def grid_points(patterns: NDArray[Any], grid: Grid) -> NDArray[np.float32]:
    """Return the numbers that a grid's bit patterns stand for."""
    if grid.is_table:
        return np.array(TABLE_POINTS, np.float32).take(patterns)
    if grid.relative_spacing == 0:
        return (patterns.astype(np.int8, order="C") - int(grid.bias)).astype(np.float32)
    every = np.arange(int(patterns.max(initial=0)) + 1) - int(grid.bias)  # Worked out once, then looked up.
    sign_bit, steps = int(grid.sign_bit), round(1 / grid.relative_spacing)
    exponent, mantissa = np.divmod(every & ~sign_bit, steps)
    size = np.ldexp((mantissa + steps * (exponent > 0)) * grid.finest_spacing, np.maximum(exponent - 1, 0))
    size = np.minimum(size, grid.high)  # Patterns that no encoder writes could overflow float32.
    return np.where(every & sign_bit, -size, size).astype(np.float32).take(patterns)


def _halves(pairs: NDArray[np.uint8]) -> NDArray[np.float32]:
    return grid_points(np.ascontiguousarray(pairs).view("<u2"), EITHER_HALF).reshape(len(pairs), -1)


def split_rows(rows: NDArray[np.uint8], fmt: Format) -> Fields:
    """rows: uint8 [rows, row_bytes] of NVFP4 or one of VLLM_FORMATS."""
    if fmt.grids is None:
        return Fields(rows[:, :-2], _halves(rows[:, -2:]))
    blocks = rows.reshape(len(rows), -1, fmt.block_bytes)
    if fmt.name == "NVFP4":  # In ggml, a group's byte j holds columns j and j + 8.
        groups = blocks[:, :, 4:].reshape(len(rows), -1, 8)
        codes = np.concatenate([groups & 15, groups >> 4], axis=2).reshape(len(rows), -1)
        pairs = np.bitwise_or(codes[:, ::2], codes[:, 1::2] << 4)
        return Fields(pairs, blocks[:, :, :4].reshape(len(rows), -1))
    end = fmt.block_size // 2
    zero_points = blocks[:, :, -1] if fmt.grids.has_zero_points else None
    scales = _halves(blocks[:, :, end : end + 2])
    return Fields(blocks[:, :, :end].reshape(len(rows), -1), scales, zero_points)
