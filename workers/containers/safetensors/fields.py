"""Takes encoded rows apart into the tensors that vLLM loads."""

from collections.abc import Callable
from functools import partial

import numpy as np

from cluster.blobs import Blob, Span
from cluster.outputs import Context
from quantfleet_kernels.fields import Fields, split_rows
from quantfleet_kernels.formats import ALL_FORMATS
from workers.tensors import StoredTensor


def _split(tensor: StoredTensor, piece: Blob | Span, context: Context) -> Fields:
    fmt = ALL_FORMATS[tensor.type]
    rows = np.frombuffer(context.blobs.get(piece), np.uint8).reshape(-1, fmt.row_bytes(tensor.shape[-1]))
    return split_rows(rows, fmt)


def _codes(tensor: StoredTensor, piece: Blob | Span, context: Context) -> bytes:
    return _split(tensor, piece, context).codes.tobytes()


def _scales(tensor: StoredTensor, piece: Blob | Span, context: Context, dtype: str) -> bytes:
    """The encoder chose numbers that every float type holds exactly."""
    scales = _split(tensor, piece, context).scales
    if dtype == "BF16":
        return (scales.view("<u4") >> 16).astype("<u2").tobytes()
    return (scales.astype("<f2") if dtype == "F16" else scales).tobytes()


def _zero_points(tensor: StoredTensor, context: Context) -> bytes:
    """Each word holds eight rows of one group."""
    points = np.concatenate(
        [np.asarray(_split(tensor, piece, context).zero_points) for piece in tensor.pieces]
    )
    eights = np.pad(points, ((0, -len(points) % 8), (0, 0))).reshape(-1, 8, points.shape[1]).astype("<u4")
    return np.bitwise_or.reduce(eights << np.arange(0, 32, 4, dtype="<u4")[:, None], axis=1).tobytes()


def field_pieces(tensor: StoredTensor, field: str, dtype: str, context: Context) -> list[Callable[[], bytes]]:
    """What makes each piece of the codes, the scales or the zero points."""
    if field == "zero points":
        return [partial(_zero_points, tensor, context)]
    make = partial(_codes, tensor) if field == "codes" else partial(_scales, tensor, dtype=dtype)
    return [partial(make, piece, context) for piece in tensor.pieces]
