"""Takes encoded rows apart into the arrays that safetensors checkpoints keep. Nothing is rounded."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantfleet_kernels.formats import EITHER_HALF, Format
from quantfleet_kernels.points import grid_points


class Fields(NamedTuple):
    codes: NDArray[np.uint8]  # [rows, bytes]. Four-bit codes are in pairs, the even column's in the low half.
    scales: NDArray[Any]  # [rows, groups]: float32, or for NVFP4 the E4M3 bytes.
    zero_points: NDArray[np.uint8] | None = None  # [rows, groups]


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
