"""Takes encoded rows apart into the arrays that safetensors checkpoints keep."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantfleet_kernels.formats import E4M3, TILE, Format
from quantfleet_kernels.points import grid_points
from quantfleet_kernels.row_scaled import nearest, read_halves


class Fields(NamedTuple):
    codes: NDArray[np.uint8]  # [rows, bytes]. Four-bit codes are in pairs, the even column's in the low half.
    scales: NDArray[Any]  # [rows, groups], or one for each tile: float32, or for FP4 their own bytes.
    zero_points: NDArray[np.uint8] | None = None  # [rows, groups]


def _in_tiles(codes: NDArray[np.uint8], scales: NDArray[np.float32]) -> Fields:
    """This only lowers exponents, so it rounds no weight above 1/7,168 of the largest in its tile's rows."""
    shared = np.maximum.reduceat(scales, range(0, len(scales), TILE))
    lowered = grid_points(codes, E4M3)
    lowered *= scales / shared.repeat(TILE, axis=0)[: len(scales)]
    return Fields(nearest(lowered, E4M3).astype(np.uint8), shared.repeat(-(-codes.shape[1] // TILE), axis=1))


def split_rows(rows: NDArray[np.uint8], fmt: Format) -> Fields:
    """rows: uint8 [rows, row_bytes] of NVFP4, MXFP4 or one of VLLM_FORMATS. Tiles start at the first."""
    if fmt.row_scale:
        return (_in_tiles if fmt.row_scale.in_tiles else Fields)(rows[:, :-2], read_halves(rows[:, -2:]))
    assert fmt.grids is not None
    blocks, size = rows.reshape(len(rows), -1, fmt.block_bytes), fmt.grids.group_size
    if fmt.name in ("NVFP4", "MXFP4"):
        # In ggml scales come first, and a byte's codes are half a group apart.
        start = fmt.block_size // size
        groups = blocks[:, :, start:].reshape(len(rows), -1, size // 2)
        codes = np.concatenate([groups & 15, groups >> 4], axis=2).reshape(len(rows), -1)
        pairs = np.bitwise_or(codes[:, ::2], codes[:, 1::2] << 4)
        return Fields(pairs, blocks[:, :, :start].reshape(len(rows), -1))
    end = size * fmt.code_bits // 8
    codes = blocks[:, :, :end].reshape(len(rows), -1)
    codes = codes ^ np.uint8(128) if fmt.code_bits == 8 else codes  # From two's complement to a bias.
    zero_points = blocks[:, :, -1] if fmt.grids.has_zero_points else None
    return Fields(codes, read_halves(blocks[:, :, end : end + 2]), zero_points)
