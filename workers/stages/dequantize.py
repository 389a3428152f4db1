"""Decodes the tensors of an already quantized source, so that later stages see only floats."""

import numpy as np
from pydantic import SerializeAsAny

from cluster.documents import Value
from cluster.errors import InputError
from cluster.outputs import Context, Output
from workers.containers.base import Container
from workers.tensors import StoredTensor


class FloatTensor(Value):
    tensor: StoredTensor
    peak: float


class Dequantize(Output):
    stage = "ingest"

    name: str
    shape: tuple[int, ...]
    parts: dict[str, StoredTensor]  # All that stand for it, by their names in the source.
    container: SerializeAsAny[Container]

    def make(self, context: Context) -> FloatTensor:
        pieces, peak = [], 0.0
        for rows in self.container.decode(self.parts, self.name, context):
            if not np.isfinite(rows).all():
                raise InputError(f"{self.name} decodes to infinite or NaN values. Copy the model again.")
            peak = max(peak, float(np.abs(rows).max()))
            pieces.append(context.blobs.put(rows.tobytes()))
        tensor = StoredTensor(type="F32", shape=self.shape, pieces=tuple(pieces))
        return FloatTensor(tensor=tensor, peak=peak)
