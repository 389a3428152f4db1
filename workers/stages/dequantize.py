"""Decodes the tensors of an already quantized source, so that later stages see only floats."""

from collections.abc import Iterator, Sequence
from typing import Self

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

    @classmethod
    def build(cls, batch: Sequence[Self], context: Context) -> Iterator[tuple[Self, FloatTensor]]:
        for output in batch:
            pieces, peak = [], 0.0
            for rows in output.container.decode(output.parts, output.name, context):
                if not np.isfinite(rows).all():
                    raise InputError(
                        f"{output.name} decodes to infinite or NaN values. Copy the model again."
                    )
                peak = max(peak, float(np.abs(rows).max()))
                pieces.append(context.blobs.put(rows.tobytes()))
            tensor = StoredTensor(type="F32", shape=output.shape, pieces=tuple(pieces))
            yield output, FloatTensor(tensor=tensor, peak=peak)
