"""Gives a forward pass its weights in transformers' form, from the source or from exported files."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from cluster.documents import Value
from cluster.outputs import Context, Ref
from workers.architectures.base import Architecture, TensorSpec
from workers.tensors import StoredTensor, TensorFile


class SourceWeights(Value):
    tensors: dict[str, StoredTensor]  # By TensorSpec.name: only those that the output reads.


class GgufWeights(Value):
    files: tuple[Ref, ...]  # Each is a TensorFile.


class WeightReader:
    def __init__(self, weights: SourceWeights | GgufWeights, context: Context) -> None:
        self._context = context
        self._is_gguf = isinstance(weights, GgufWeights)
        if isinstance(weights, SourceWeights):
            self._tensors = weights.tensors
        else:
            files = (context.load(file, TensorFile) for file in weights.files)
            self._tensors = {name: tensor for file in files for name, tensor in file.tensors.items()}

    def _stored(self, spec: TensorSpec) -> StoredTensor:
        return self._tensors[spec.gguf if self._is_gguf else spec.name]

    def _scale(self, spec: TensorSpec) -> np.ndarray | None:
        name = spec.gguf.removesuffix(".weight") + ".scale"
        return self._tensors[name].read(self._context) if self._is_gguf and name in self._tensors else None

    def head(self, architecture: Architecture) -> TensorSpec:
        """Some GGUF files of tied models have a head of their own, which llama.cpp then uses."""
        if self._is_gguf and "output.weight" in self._tensors:
            return replace(architecture.head, gguf="output.weight")
        return architecture.head

    def pieces(self, spec: TensorSpec) -> Iterator[np.ndarray]:
        """Runs of rows, for the embeddings and the head, which are large and have no transform."""
        scale = self._scale(spec)
        for rows in self._stored(spec).read_pieces(self._context):
            yield rows if scale is None else rows * scale

    def whole(self, spec: TensorSpec) -> np.ndarray:
        tensor = self._stored(spec).read(self._context)
        if (scale := self._scale(spec)) is not None:
            tensor *= scale
        return spec.transform.from_gguf(tensor) if self._is_gguf and spec.transform else tensor

    def rows(self, spec: TensorSpec, indices: np.ndarray) -> np.ndarray:
        found = np.empty((*indices.shape, spec.shape[-1]), np.float32)
        start = 0
        for piece in self.pieces(spec):
            inside = (indices >= start) & (indices < start + len(piece))
            found[inside] = piece[indices[inside] - start]
            start += len(piece)
        return found
