"""Lossless changes between a tensor's form in transformers and its form in GGUF."""

from typing import Literal

import numpy as np

from cluster.documents import Value


class Transposed(Value):
    """GPT-2 stores matrices as [inputs, outputs]."""

    kind: Literal["transposed"] = "transposed"

    def source_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[::-1]

    def to_gguf(self, tensor: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(tensor.T)

    def from_gguf(self, tensor: np.ndarray) -> np.ndarray:
        return self.to_gguf(tensor)


class RotaryPairs(Value):
    """transformers rotates each head's two halves against each other; llama.cpp rotates neighbours."""

    kind: Literal["rotary_pairs"] = "rotary_pairs"
    head_size: int

    def source_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape

    def _regroup(self, tensor: np.ndarray, outer: int, inner: int) -> np.ndarray:
        return tensor.reshape(-1, outer, inner, *tensor.shape[1:]).swapaxes(1, 2).reshape(tensor.shape)

    def to_gguf(self, tensor: np.ndarray) -> np.ndarray:
        return self._regroup(tensor, 2, self.head_size // 2)

    def from_gguf(self, tensor: np.ndarray) -> np.ndarray:
        return self._regroup(tensor, self.head_size // 2, 2)


Transform = Transposed | RotaryPairs
