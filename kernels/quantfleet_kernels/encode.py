"""A weight matrix in, ggml's bytes out."""

import numpy as np
from numpy.typing import NDArray

from quantfleet_kernels.codebooks.codec import CodebookCodec
from quantfleet_kernels.codec import Codec
from quantfleet_kernels.floats import FloatCodec
from quantfleet_kernels.formats import TENSOR_SCALE_RANGE, Format
from quantfleet_kernels.row_scaled import RowCodec
from quantfleet_kernels.scalar import ScalarCodec

CODECS: dict[str, type[Codec]] = {
    "codebook": CodebookCodec,
    "float": FloatCodec,
    "row": RowCodec,
    "scalar": ScalarCodec,
}


def codec_for(fmt: Format, columns: int, tensor_scale: float = 1.0, gpu: str | None = None) -> Codec:
    """Return the codec for rows of so many columns, or raise ValueError if the format cannot hold them."""
    if columns % fmt.block_size:
        raise ValueError(f"{fmt.name} needs a multiple of {fmt.block_size} columns, not {columns}.")
    lowest, highest = TENSOR_SCALE_RANGE if fmt.has_tensor_scale else (1, 1)
    if not lowest <= tensor_scale <= highest:
        raise ValueError(f"{fmt.name} cannot take a tensor scale of {tensor_scale}; use tensor_scale().")
    return CODECS[fmt.codec](fmt, float(tensor_scale), gpu)


def encode(
    weight: NDArray[np.float32],
    fmt: Format,
    importance: NDArray[np.float32] | None = None,
    tensor_scale: float = 1.0,
    gpu: str | None = None,
) -> NDArray[np.uint8]:
    """Return weight in ggml's layout, uint8 [rows, row_bytes], on one core and without the GIL.

    weight: float32 [rows, columns], finite. Values beyond the format's range saturate.
    importance: [columns], mean squared input per column, of any magnitude. None weights columns evenly.
    tensor_scale: what the decoded values will be multiplied by, for a format that has one.
    gpu: a torch device to search on instead. The error is the same, but near ties are settled differently.
    A row's bytes do not depend on the other rows.
    """
    if weight.ndim != 2 or weight.dtype != np.float32:
        raise ValueError(f"weight must be a float32 matrix, not {weight.dtype} {list(weight.shape)}.")
    rows, columns = weight.shape
    codec = codec_for(fmt, columns, tensor_scale, gpu)
    importance = np.ones(columns, np.float32) if importance is None else importance
    if importance.shape != (columns,):
        raise ValueError(f"importance has shape {list(importance.shape)}, but needs [{columns}].")
    if not (np.isfinite(importance) & (importance >= 0)).all():
        raise ValueError("importance must be finite and not negative.")
    if weight.size == 0:
        return np.zeros((rows, fmt.row_bytes(columns)), np.uint8)
    return codec.encode(weight, importance)
