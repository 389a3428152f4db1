"""Gives a forward pass its weights in transformers' form, from the store or from exported files."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pydantic import SerializeAsAny

from cluster.documents import Shared, Value
from cluster.outputs import Context, Ref
from workers.containers.base import Activations, Container
from workers.containers.gguf.transforms import RotaryPairs, Transform
from workers.encodings import Encodings
from workers.tensors import StoredTensor, TensorFile

if TYPE_CHECKING:
    import torch
    from torch import Tensor


class Encoded(Value):
    """A tensor of a variant that is not written."""

    result: Ref  # Encodings
    index: int
    scale: float


@dataclass(frozen=True, slots=True)  # Not a Value: a large model has 40,000.
class Weight:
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

    def pieces(self, name: str, device: "torch.device") -> Iterator["Tensor"]:
        """Runs of float32 rows, as they are stored. The embeddings and the head have no transform."""
        place, context = self.tensors[name].place, self._context
        if isinstance(place, StoredTensor):
            return place.pieces_on(device, context)
        if isinstance(place, Encoded):
            pieces = context.load(place.result, Encodings).rows(place.index).pieces_on(device, context)
            return (rows * place.scale for rows in pieces)
        assert self._container is not None
        return self._container.decode_on(device, self._in_files, place, context)

    def whole(self, name: str, device: "torch.device") -> "Tensor":
        import torch

        weight = self.tensors[name]
        tensor = torch.empty(weight.shape, dtype=torch.float32, device=device)
        flat, start = tensor.view(math.prod(weight.shape[:-1]), math.prod(weight.shape[-1:])), 0
        for rows in self.pieces(name, device):
            flat[start : start + len(rows)] = rows
            start += len(rows)
        match weight.transform:
            case None:
                return tensor
            case RotaryPairs() as pairs:  # The one that large matrices meet, and torch can undo it.
                return pairs.from_gguf(tensor)  # type: ignore[arg-type, return-value]
        return torch.tensor(weight.transform.from_gguf(tensor.cpu().numpy()), device=device)

    def rows(self, name: str, indices: "Tensor") -> "Tensor":
        import torch

        found, start = torch.empty(*indices.shape, self.tensors[name].shape[-1], device=indices.device), 0
        for piece in self.pieces(name, indices.device):
            inside = (indices >= start) & (indices < start + len(piece))
            found[inside] = piece[indices[inside] - start]
            start += len(piece)
        return found

    def input_scale(self, name: str) -> float:
        assert self._container is not None
        return self._container.input_scale(self._in_files, str(self.tensors[name].place), self._context)
