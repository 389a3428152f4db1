"""Writes a shard of a safetensors variant, taking encoded rows apart into the tensors that vLLM loads."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Self

import numpy as np

from cluster.blobs import Blob, Span
from cluster.documents import Value
from cluster.outputs import Context, Output, Ref
from quantfleet_kernels.fields import Fields, split_rows
from quantfleet_kernels.formats import ALL_FORMATS
from workers.containers.safetensors.header import read_safetensors_header
from workers.containers.safetensors.schemes import Field
from workers.stages.export import ExportedFile, Piece, write_tensors
from workers.stages.quantize import EncodedTensor
from workers.stages.smooth import InputScale
from workers.tensors import StoredTensor, TensorEntry


class FieldOf(Value):
    result: Ref  # An EncodedTensor, or for an input divisor an InputScale.
    field: Field | None  # None is the whole of a float tensor.
    tensor_scale: float = 1.0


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


def _pieces(part: FieldOf, entry: TensorEntry, context: Context) -> Iterable[Piece]:
    if part.field == "input divisor":
        return [np.float32(1 / context.load(part.result, InputScale).multiplier).tobytes]
    tensor = context.load(part.result, EncodedTensor).tensor
    match part.field:
        case "codes":
            return [partial(_codes, tensor, piece, context) for piece in tensor.pieces]
        case "scales":
            return [partial(_scales, tensor, piece, context, entry.type) for piece in tensor.pieces]
        case "zero points":
            return [partial(_zero_points, tensor, context)]
        case "shape":
            return [np.array(tensor.shape, "<i8").tobytes]
        case "multiplier":
            return [np.float32(part.tensor_scale).tobytes]
        case "divisor":
            return [np.float32(1 / part.tensor_scale).tobytes]
    return tensor.pieces


class ExportSafetensors(Output):
    stage = "export"

    header: Blob
    size: int
    tensors: dict[str, FieldOf | StoredTensor]  # What is not encoded is copied from the source.

    @classmethod
    def build(cls, batch: Sequence[Self], context: Context) -> Iterator[tuple[Self, ExportedFile]]:
        for output in batch:
            yield output, output._write(context)

    def _write(self, context: Context) -> ExportedFile:
        header = context.blobs.get(self.header)
        entries = read_safetensors_header(lambda at, count: header[at : at + count], self.size, "The export")
        encoded = {
            name.removesuffix("_packed"): context.load(part.result, EncodedTensor)
            for name, part in self.tensors.items()
            if isinstance(part, FieldOf) and part.field in (None, "codes")
        }

        def pieces_of(entry: TensorEntry) -> Iterable[Piece]:
            part = self.tensors[entry.name]
            return part.pieces if isinstance(part, StoredTensor) else _pieces(part, entry, context)

        return write_tensors(header, entries, pieces_of, encoded, context)
