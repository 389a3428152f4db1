"""Merges a LoRA adapter into the source's tensors, so that later stages see only whole weights."""

from collections.abc import Iterator

import numpy as np

from cluster.documents import Value
from cluster.outputs import Context, Output
from workers.stages.dequantize import FloatTensors, store_floats
from workers.tensors import StoredTensor


class Adapted(Value):
    """One tensor. Its fields are as in sources.adapter.Merge."""

    parts: dict[str, StoredTensor]
    scale: float
    type: str

    def pieces(self, context: Context) -> Iterator[np.ndarray]:
        # In float64, so that the order of sums, which threads change, does not show in the result.
        small = {k: part.read(context).astype(np.float64) for k, part in self.parts.items() if k != "start"}
        if "rows" in small:
            small |= {"up": small["rows"].T, "down": small["columns"].T}
        first = 0
        for piece in self.parts["start"].read_pieces(context):
            rows = slice(first, first := first + len(piece))
            change = small["up"][rows] @ small["down"] if "up" in small else small.get("added", 0.0)
            merged = piece + self.scale * change
            if "magnitude" in small:
                merged *= small["magnitude"][rows, None] / np.linalg.norm(merged, axis=1, keepdims=True)
            yield merged.astype(np.float32)


class MergeAdapter(Output):
    stage = "ingest"

    tensors: dict[str, Adapted]

    def make(self, context: Context) -> FloatTensors:
        tensors = {
            name: (t.type, t.parts["start"].shape, t.pieces(context)) for name, t in self.tensors.items()
        }
        return store_floats(tensors, context, "once the adapter is merged")
