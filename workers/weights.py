"""Gives a forward pass its weights in transformers' form, from the store or from exported files."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from cluster.documents import Shared, Value
from cluster.outputs import Context, Ref
from workers.architectures.base import Architecture
from workers.architectures.specs import TensorSpec
from workers.containers.safetensors.packed import WEIGHT_PARTS, unpack
from workers.containers.safetensors.schemes import Activations
from workers.tensors import StoredTensor, TensorFile, piece_rows


class StoredWeights(Shared):
    tensors: dict[str, StoredTensor]  # By TensorSpec.name: only those that the output reads.
    is_gguf: bool = False


class EncodedWeights(Value):
    """Tensors for a GGUF that is not written."""

    tensors: dict[str, Ref]
    scales: dict[str, float]


class _Encoded(Value):
    tensor: StoredTensor


class GgufWeights(Value):
    files: tuple[Ref, ...]  # Each is a TensorFile.


class SafetensorsWeights(Value):
    files: tuple[Ref, ...]
    prefix: str
    activations: Activations | None  # How runtimes round the inputs of quantized matrices.


Weights = StoredWeights | EncodedWeights | GgufWeights | SafetensorsWeights


def checkpoint_name(spec: TensorSpec, prefix: str) -> str:
    return spec.name if spec.name.startswith(("lm_head.", "mtp.")) else prefix + spec.name


def tensors_of_files(files: tuple[Ref, ...], context: Context) -> dict[str, StoredTensor]:
    return {name: tensor for ref in files for name, tensor in context.load(ref, TensorFile).tensors.items()}


def packed_parts(tensors: Mapping[str, StoredTensor], name: str) -> dict[str, StoredTensor] | None:
    """The tensors that stand for `name` in a safetensors checkpoint, if it is quantized."""
    module = name.removesuffix(".weight")
    if module == name or f"{module}.weight_scale" not in tensors:
        return None
    return {part: tensors[f"{module}.{part}"] for part in WEIGHT_PARTS if f"{module}.{part}" in tensors}


def gguf_scale(tensors: Mapping[str, StoredTensor], name: str, context: Context) -> float:
    """`name` may be one expert's."""
    stacked, _, index = name.removesuffix("]").partition("[")
    scales = tensors.get(stacked.removesuffix(".weight") + ".scale") if stacked.endswith(".weight") else None
    return float(scales.read(context).ravel()[int(index or 0)]) if scales else 1.0


class WeightReader:
    def __init__(self, weights: Weights, context: Context) -> None:
        self._weights, self._context = weights, context
        if isinstance(weights, StoredWeights):
            self._tensors, self._is_gguf = weights.tensors, weights.is_gguf
        elif isinstance(weights, EncodedWeights):
            self._tensors = {
                name: context.load(ref, _Encoded).tensor for name, ref in weights.tensors.items()
            }
            self._is_gguf = True
        else:
            self._tensors = tensors_of_files(weights.files, context)
            self._is_gguf = isinstance(weights, GgufWeights)

    @property
    def is_source(self) -> bool:
        return isinstance(self._weights, StoredWeights)

    def _name(self, spec: TensorSpec) -> str:
        if isinstance(self._weights, SafetensorsWeights):
            return checkpoint_name(spec, self._weights.prefix)
        return spec.in_gguf if isinstance(self._weights, GgufWeights) else spec.name

    def _scale(self, name: str) -> float:
        if isinstance(self._weights, EncodedWeights):
            return self._weights.scales.get(name, 1.0)
        return gguf_scale(self._tensors, name, self._context) if self._is_gguf else 1.0

    def head(self, architecture: Architecture) -> TensorSpec:
        """Some GGUF files of tied models have a head of their own, which llama.cpp then uses."""
        if "output.weight" in self._tensors:
            return replace(architecture.head, gguf="output.weight")
        return architecture.head

    def pieces(self, spec: TensorSpec) -> Iterator[np.ndarray]:
        """Runs of rows, for the embeddings and the head, which are large and have no transform."""
        name = self._name(spec)
        if packed_parts(self._tensors, name):
            yield from np.split(self.whole(spec), np.cumsum(piece_rows(spec.shape))[:-1])
            return
        scale = self._scale(name)
        for rows in self._tensors[name].read_pieces(self._context):
            yield rows if scale == 1 else rows * np.float32(scale)

    def whole(self, spec: TensorSpec) -> np.ndarray:
        name = self._name(spec)
        if parts := packed_parts(self._tensors, name):
            return unpack(parts, self._context)
        tensor = self._tensors[name].read(self._context)
        if (scale := self._scale(name)) != 1:
            tensor *= np.float32(scale)
        return spec.transform.from_gguf(tensor) if self._is_gguf and spec.transform else tensor

    def rows(self, spec: TensorSpec, indices: np.ndarray) -> np.ndarray:
        found = np.empty((*indices.shape, spec.shape[-1]), np.float32)
        start = 0
        for piece in self.pieces(spec):
            inside = (indices >= start) & (indices < start + len(piece))
            found[inside] = piece[indices[inside] - start]
            start += len(piece)
        return found

    def input_rounding(self, spec: TensorSpec) -> tuple[Activations, float] | None:
        """How a runtime would round this matrix's inputs, and under what tensor scale."""
        if not isinstance(self._weights, SafetensorsWeights) or not self._weights.activations:
            return None
        if not packed_parts(self._tensors, name := self._name(spec)):
            return None
        divisor = self._tensors.get(name.removesuffix("weight") + "input_global_scale")
        return self._weights.activations, 1 / divisor.read(self._context).item() if divisor else 1.0
