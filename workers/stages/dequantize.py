"""Decodes the tensors of an already quantized source, so that later stages see only floats."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from gguf import GGMLQuantizationType, quantize
from pydantic import SerializeAsAny

from cluster.documents import Value
from cluster.errors import InputError
from cluster.outputs import Context, Output
from cluster.packs import Packer
from workers.containers.base import Container
from workers.tensors import StoredTensor, decode


class FloatTensors(Value):
    tensors: dict[str, StoredTensor]
    peaks: dict[str, float]


def store_floats(
    tensors: Mapping[str, tuple[str, tuple[int, ...], Iterable[np.ndarray]]], context: Context, when: str
) -> FloatTensors:
    """Each is given as its type, its shape, and its pieces in float32."""
    places, peaks = {name: list[int]() for name in tensors}, dict.fromkeys(tensors, 0.0)
    with Packer(context.blobs) as packer, np.errstate(all="ignore"):
        for name, (kind, _, pieces) in tensors.items():
            for rows in pieces:
                data = quantize(rows, GGMLQuantizationType[kind]).tobytes()
                if not np.isfinite(peak := np.abs(decode(data, kind, rows.shape[-1])).max()):
                    raise InputError(f"{name} has infinite or NaN values {when}. Copy the model again.")
                peaks[name] = max(peaks[name], float(peak))
                places[name].append(packer.add(data))
        spans = packer.finish()
    stored = {
        name: StoredTensor(type=kind, shape=shape, pieces=tuple(spans[at] for at in places[name]))
        for name, (kind, shape, _) in tensors.items()
    }
    return FloatTensors(tensors=stored, peaks=peaks)


class Dequantize(Output):
    stage = "ingest"

    shapes: dict[str, tuple[int, ...]]
    parts: dict[str, StoredTensor]  # All that stand for them, by their names in the source.
    container: SerializeAsAny[Container]

    def make(self, context: Context) -> FloatTensors:
        def pieces(name: str) -> Iterator[np.ndarray]:  # A generator, so that one matrix is held at a time.
            yield from self.container.decode(self.parts, name, context)

        tensors = {name: ("F32", shape, pieces(name)) for name, shape in self.shapes.items()}
        return store_floats(tensors, context, "once it is decoded")
