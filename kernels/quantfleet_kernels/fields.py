"""Takes encoded rows apart into the arrays that safetensors checkpoints keep. Nothing is rounded."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantfleet_kernels.formats import EITHER_HALF, Format, Grid


class Fields(NamedTuple):
    codes: NDArray[np.uint8]  # [rows, bytes]. Four-bit codes are in pairs, the even column's in the low half.
    scales: NDArray[Any]  # [rows, groups]: float32, or for NVFP4 the E4M3 bytes.
    zero_points: NDArray[np.uint8] | None = None  # [rows, groups]


def grid_points(patterns: NDArray[Any], grid: Grid) -> NDArray[np.float32]:
    """Return what the bit patterns of a signed float grid stand for."""
    steps = round(1 / grid.relative_spacing)
    exponent, mantissa = np.divmod(patterns.astype(np.int32) & (int(grid.sign_bit) - 1), steps)
    size = np.ldexp((mantissa + steps * (exponent > 0)) * grid.finest_spacing, np.maximum(exponent - 1, 0))
    return np.where(patterns >= grid.sign_bit, -size, size).astype(np.float32)


def _halves(pairs: NDArray[np.uint8]) -> NDArray[np.float32]:
    return grid_points(np.ascontiguousarray(pairs).view("<u2"), EITHER_HALF).reshape(len(pairs), -1)


def split_rows(rows: NDArray[np.uint8], fmt: Format) -> Fields:
    """rows: uint8 [rows, row_bytes] of NVFP4 or one of VLLM_FORMATS."""
    if fmt.scheme is None:
        return Fields(rows[:, :-2], _halves(rows[:, -2:]))
    blocks = rows.reshape(len(rows), -1, fmt.block_bytes)
    if fmt.name == "NVFP4":  # In ggml, a group's byte j holds columns j and j + 8.
        groups = blocks[:, :, 4:].reshape(len(rows), -1, 8)
        codes = np.concatenate([groups & 15, groups >> 4], axis=2).reshape(len(rows), -1)
        return Fields(
            np.bitwise_or(codes[:, ::2], codes[:, 1::2] << 4), blocks[:, :, :4].reshape(len(rows), -1)
        )
    end = fmt.block_size // 2
    zero_points = blocks[:, :, -1] if fmt.scheme.has_zero_points else None
    return Fields(
        blocks[:, :, :end].reshape(len(rows), -1), _halves(blocks[:, :, end : end + 2]), zero_points
    )


def decode_int4(rows: NDArray[np.uint8], fmt: Format) -> NDArray[np.float32]:
    """For solvers, which compare their own results. Exported files are read by another decoder."""
    codes, scales, zero_points = split_rows(rows, fmt)
    values = np.stack([codes & 15, codes >> 4], axis=2).reshape(*scales.shape, -1).astype(np.float32)
    values -= 8 if zero_points is None else zero_points[:, :, None]
    return (values * scales[:, :, None]).reshape(len(rows), -1)
