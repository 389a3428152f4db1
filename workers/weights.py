"""Gives a forward pass its weights in transformers' form, from the store or from exported files."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pydantic import SerializeAsAny

from cluster.documents import Shared, Value
from cluster.outputs import Context, Ref
from workers.containers.base import Activations, Cached, Container
from workers.containers.gguf.transforms import RotaryPairs, Share, Transform
from workers.encodings import Encodings
from workers.tensors import StoredTensor, TensorFile
from workers.values import Values

if TYPE_CHECKING:
    import torch
    from torch import Tensor


class Encoded(Value):
    """A tensor of a variant that is not written."""

    result: Ref  # Encodings
    index: int
    scale: float
    values: Values  # What was encoded, which says what was folded into it.


@dataclass(frozen=True, slots=True)  # Not a Value: a large model has 40,000.
class Weight:
    place: StoredTensor | Encoded | str  # The source's tensor, an encoding, or a key in the files.
    module: str
    block: int | None
    measured: bool  # Calibration keeps statistics of its module's input.
    shape: tuple[int, ...]  # As it is stored.
    transform: SerializeAsAny[Transform] | None = None  # What must be undone.
    activations: Activations | None = None  # How runtimes round its inputs.
    scales_cache: bool = False  # As in a TensorType.
    others: tuple["Weight", ...] = ()  # Those with the rest of its rows.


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
        # Gemma 4's router has weights that are named like tensor scales. The model applies those itself.
        keys = (weight.place for weight in self.tensors.values() if isinstance(weight.place, str))
        self._not_scales = {key: self._in_files.pop(key) for key in keys if key.endswith(".scale")}
        self.is_source = all(isinstance(weight.place, StoredTensor) for weight in self.tensors.values())

    def pieces(self, name: str, device: "torch.device") -> Iterator["Tensor"]:
        """Runs of float32 rows, as they are stored. The embeddings and the head have no transform."""
        return self._pieces(self.tensors[name], device)

    def _pieces(self, weight: Weight, device: "torch.device") -> Iterator["Tensor"]:
        place, context = weight.place, self._context
        place = self._not_scales.get(place, place) if isinstance(place, str) else place
        if isinstance(place, StoredTensor):
            return place.pieces_on(device, context)
        if isinstance(place, Encoded):
            pieces = context.load(place.result, Encodings).rows(place.index).pieces_on(device, context)
            return (rows * place.scale for rows in pieces)
        assert self._container is not None
        return self._container.decode_on(device, self._in_files, place, context)

    def whole(self, name: str, device: "torch.device") -> "Tensor":
        weight = self.tensors[name]
        whole, place = self._joined(weight, device), weight.place
        # Unfolded, an encoding can stand beside any of the source's tensors.
        return (
            place.values.unfolded(whole, place.index, self._context) if isinstance(place, Encoded) else whole
        )

    def _joined(self, weight: Weight, device: "torch.device") -> "Tensor":
        if not weight.others:
            return self._undone(weight, device)
        shares = [(each.transform, self._undone(each, device)) for each in (weight, *weight.others)]
        whole = shares[0][1].new_empty(sum(len(rows) for _, rows in shares), *shares[0][1].shape[1:])
        for share, rows in shares:
            assert isinstance(share, Share)
            whole[share.rows(len(whole))] = rows
        return whole

    def _undone(self, weight: Weight, device: "torch.device") -> "Tensor":
        import torch

        tensor = torch.empty(weight.shape, dtype=torch.float32, device=device)
        flat, start = tensor.view(math.prod(weight.shape[:-1]), math.prod(weight.shape[-1:])), 0
        for rows in self._pieces(weight, device):
            flat[start : start + len(rows)] = rows
            start += len(rows)
        match weight.transform:
            case None:
                return tensor
            case RotaryPairs() | Share() as moved:  # Large matrices meet these, and torch can undo them.
                return moved.from_gguf(tensor)  # type: ignore[arg-type, return-value]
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

    def cache_scale(self, name: str, of: Cached) -> float:
        assert self._container is not None
        return self._container.cache_scale(self._in_files, str(self.tensors[name].place), of, self._context)
