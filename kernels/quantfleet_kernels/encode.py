"""A weight matrix in, ggml's bytes out."""

import numpy as np
from numpy.typing import NDArray

from quantfleet_kernels.floats import encode_floats
from quantfleet_kernels.formats import TENSOR_SCALE_RANGE, Format
from quantfleet_kernels.fp8 import encode_fp8
from quantfleet_kernels.ggml_layout import pack
from quantfleet_kernels.nearest import solve
from quantfleet_kernels.simd import LANES
from quantfleet_kernels.weighting import weigh_columns

_SLAB_WEIGHTS = 1 << 19  # Solved and packed at a time, so that the symbols stay in cache.


def encode(
    weight: NDArray[np.float32],
    fmt: Format,
    importance: NDArray[np.float32] | None = None,
    tensor_scale: float = 1.0,
) -> NDArray[np.uint8]:
    """Return weight in ggml's layout, uint8 [rows, row_bytes], on one core and without the GIL.

    weight: float32 [rows, columns], finite. Values beyond the format's range saturate.
    importance: [columns], mean squared input per column, of any magnitude. None weights columns evenly.
    tensor_scale: what the decoded values will be multiplied by, for a format that has one.
    A row's bytes do not depend on the other rows.
    """
    _check(weight, fmt, importance, tensor_scale)
    if fmt.has_row_scale:
        return encode_fp8(weight)
    if fmt.scheme is None:
        return encode_floats(weight, fmt)
    rows, columns = weight.shape
    packed = np.empty((rows, fmt.row_bytes(columns)), np.uint8)
    if packed.size == 0:
        return packed
    if importance is None or not fmt.uses_importance:
        importance = np.ones(columns, np.float32)
    weighting = weigh_columns(importance, fmt)
    slab_rows = max(1, _SLAB_WEIGHTS // (columns * LANES)) * LANES
    for top in range(0, rows, slab_rows):
        slab = weight[top : top + slab_rows]
        if not np.isfinite(slab).all():
            raise ValueError(f"weight holds NaN or infinity, which {fmt.name} cannot store.")
        packed[top : top + slab_rows] = pack(solve(slab, fmt, weighting, float(tensor_scale)), fmt)[
            : len(slab)
        ]
    return packed


def _check(
    weight: NDArray[np.float32], fmt: Format, importance: NDArray[np.float32] | None, tensor_scale: float
) -> None:
    if weight.ndim != 2 or weight.dtype != np.float32:
        raise ValueError(f"weight must be a float32 matrix, not {weight.dtype} {list(weight.shape)}.")
    columns = weight.shape[1]
    if columns % fmt.block_size:
        raise ValueError(
            f"weight has {columns} columns, but {fmt.name} needs a multiple of {fmt.block_size}."
        )
    if importance is not None:
        if importance.shape != (columns,):
            raise ValueError(f"importance has shape {list(importance.shape)}, but needs [{columns}].")
        if not (np.isfinite(importance) & (importance >= 0)).all():
            raise ValueError("importance must be finite and not negative.")
    check_tensor_scale(fmt, tensor_scale)


def check_tensor_scale(fmt: Format, tensor_scale: float) -> None:
    lowest, highest = TENSOR_SCALE_RANGE if fmt.has_tensor_scale else (1, 1)
    if not lowest <= tensor_scale <= highest:
        raise ValueError(f"{fmt.name} cannot take a tensor scale of {tensor_scale}; use tensor_scale().")
