"""Decodes the tensors of an already quantized source, so that later stages see only floats."""

import numpy as np
from pydantic import SerializeAsAny

from cluster.documents import Value
from cluster.errors import InputError
from cluster.outputs import Context, Output
from cluster.packs import Packer
from workers.containers.base import Container
from workers.tensors import StoredTensor


class FloatTensors(Value):
    tensors: dict[str, StoredTensor]
    peaks: dict[str, float]


class Dequantize(Output):
    stage = "ingest"

    shapes: dict[str, tuple[int, ...]]
    parts: dict[str, StoredTensor]  # All that stand for them, by their names in the source.
    container: SerializeAsAny[Container]

    def make(self, context: Context) -> FloatTensors:
        places, peaks = {name: list[int]() for name in self.shapes}, dict.fromkeys(self.shapes, 0.0)
        with Packer(context.blobs) as packer:
            for name in self.shapes:
                for rows in self.container.decode(self.parts, name, context):
                    if not np.isfinite(rows).all():
                        raise InputError(f"{name} decodes to infinite or NaN values. Copy the model again.")
                    peaks[name] = max(peaks[name], float(np.abs(rows).max()))
                    places[name].append(packer.add(rows.tobytes()))
            spans = packer.finish()
        tensors = {
            name: StoredTensor(type="F32", shape=shape, pieces=tuple(spans[at] for at in places[name]))
            for name, shape in self.shapes.items()
        }
        return FloatTensors(tensors=tensors, peaks=peaks)
