"""Decodes the tensors of an already quantized source, so that later stages see only floats."""

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from cluster.documents import Value
from cluster.errors import InputError
from cluster.outputs import Context, Output
from workers.containers.safetensors.packed import unpack
from workers.tensors import StoredTensor, piece_rows
from workers.weights import gguf_scale


class FloatTensor(Value):
    tensor: StoredTensor
    peak: float


class Dequantize(Output):
    stage = "ingest"

    name: str
    shape: tuple[int, ...]
    parts: dict[str, StoredTensor]  # By their names in a GGUF, or else by what follows the module's.
    is_gguf: bool

    @classmethod
    def build(cls, batch: Sequence[Self], context: Context) -> Iterator[tuple[Self, FloatTensor]]:
        for output in batch:
            pieces, peak = [], 0.0
            for rows in output._rows(context):
                if not np.isfinite(rows).all():
                    raise InputError(
                        f"{output.name} decodes to infinite or NaN values. Copy the model again."
                    )
                peak = max(peak, float(np.abs(rows).max()))
                pieces.append(context.blobs.put(rows.tobytes()))
            tensor = StoredTensor(type="F32", shape=output.shape, pieces=tuple(pieces))
            yield output, FloatTensor(tensor=tensor, peak=peak)

    def _rows(self, context: Context) -> Iterator[np.ndarray]:
        if not self.is_gguf:
            return iter(np.split(unpack(self.parts, context), np.cumsum(piece_rows(self.shape))[:-1]))
        scale = np.float32(gguf_scale(self.parts, self.name, context))
        return (rows * scale for rows in self.parts[self.name].read_pieces(context))
