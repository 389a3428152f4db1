"""Gives a forward pass its weights in transformers' form, from the store or from exported files."""

from collections.abc import Iterator

import numpy as np
from pydantic import SerializeAsAny

from cluster.documents import Shared, Value
from cluster.outputs import Context, Ref
from workers.containers.base import Activations, Container
from workers.containers.gguf.transforms import Transform
from workers.encodings import Encodings
from workers.tensors import StoredTensor, TensorFile, join_pieces


class Encoded(Value):
    """A tensor of a variant that is not written."""

    result: Ref  # Encodings
    index: int
    scale: float


class Weight(Value):
    place: StoredTensor | Encoded | str  # The source's tensor, an encoding, or a key in the files.
    module: str
    block: int | None
    measured: bool  # Calibration keeps statistics of its module's input.
    shape: tuple[int, ...]  # As it is stored.
    transform: SerializeAsAny[Transform] | None = None  # What must be undone.
    activations: Activations | None = None  # How runtimes round its inputs.


class WeightTable(Shared):
    tensors: dict[str, Weight]  # By TensorSpec.name: only those that the output reads.


class Weights(Value):
    table: WeightTable  # Variants in one container share it.
    files: tuple[Ref, ...] = ()  # Each is a TensorFile.
    container: SerializeAsAny[Container] | None = None

    @property
    def tensors(self) -> dict[str, Weight]:
        return self.table.tensors


class WeightReader:
    def __init__(self, weights: Weights, context: Context) -> None:
        self.tensors, self._container, self._context = weights.tensors, weights.container, context
        files = (context.load(ref, TensorFile) for ref in weights.files)
        self._in_files = {name: tensor for file in files for name, tensor in file.tensors.items()}
        self.is_source = all(isinstance(weight.place, StoredTensor) for weight in self.tensors.values())

    def pieces(self, name: str) -> Iterator[np.ndarray]:
        """Runs of rows, as they are stored. The embeddings and the head have no transform."""
        place = self.tensors[name].place
        if isinstance(place, StoredTensor):
            return place.read_pieces(self._context)
        if isinstance(place, Encoded):
            pieces = self._context.load(place.result, Encodings).rows(place.index).read_pieces(self._context)
            return (rows * np.float32(place.scale) for rows in pieces)
        assert self._container is not None
        return self._container.decode(self._in_files, place, self._context)

    def whole(self, name: str) -> np.ndarray:
        weight = self.tensors[name]
        tensor = join_pieces(self.pieces(name), weight.shape)
        return weight.transform.from_gguf(tensor) if weight.transform else tensor

    def rows(self, name: str, indices: np.ndarray) -> np.ndarray:
        found = np.empty((*indices.shape, self.tensors[name].shape[-1]), np.float32)
        start = 0
        for piece in self.pieces(name):
            inside = (indices >= start) & (indices < start + len(piece))
            found[inside] = piece[indices[inside] - start]
            start += len(piece)
        return found

    def input_scale(self, name: str) -> float:
        assert self._container is not None
        return self._container.input_scale(self._in_files, str(self.tensors[name].place), self._context)
