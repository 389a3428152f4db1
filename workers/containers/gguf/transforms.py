"""Changes between a tensor's form in transformers and its form in GGUF. Only the last two can round."""

from abc import abstractmethod

import numpy as np
from pydantic import SerializeAsAny, computed_field

from cluster.documents import Value


class Transform(Value):
    @computed_field  # type: ignore[prop-decorator]
    @property
    def kind(self) -> str:
        """Keeps transforms with equal fields apart in cache keys."""
        return type(self).__name__

    def gguf_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape

    @abstractmethod
    def to_gguf(self, tensor: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def from_gguf(self, tensor: np.ndarray) -> np.ndarray: ...


def _regroup(tensor: np.ndarray, outer: int, inner: int) -> np.ndarray:
    """Along the first axis, transpose each run of outer by inner items."""
    return tensor.reshape(-1, outer, inner, *tensor.shape[1:]).swapaxes(1, 2).reshape(tensor.shape)


class RotaryPairs(Transform):
    """transformers rotates each head's two halves against each other; llama.cpp rotates neighbours."""

    head_size: int

    def to_gguf(self, tensor: np.ndarray) -> np.ndarray:
        return _regroup(tensor, 2, self.head_size // 2)

    def from_gguf(self, tensor: np.ndarray) -> np.ndarray:
        return _regroup(tensor, self.head_size // 2, 2)


class ValueHeads(Transform):
    """transformers keeps a key head's value heads together; llama.cpp deals them out in rounds."""

    key_heads: int
    values_per_key: int
    head_size: int
    start: int = 0  # What comes before this is not values.
    in_columns: bool = False

    def _reorder(self, tensor: np.ndarray, outer: int, inner: int) -> np.ndarray:
        heads = self.start + np.arange(outer * inner * self.head_size).reshape(-1, self.head_size)
        order = np.concatenate([np.arange(self.start), _regroup(heads, outer, inner).ravel()])
        return tensor.take(order, axis=-1 if self.in_columns else 0)

    def to_gguf(self, tensor: np.ndarray) -> np.ndarray:
        return self._reorder(tensor, self.key_heads, self.values_per_key)

    def from_gguf(self, tensor: np.ndarray) -> np.ndarray:
        return self._reorder(tensor, self.values_per_key, self.key_heads)


class Squeezed(Transform):
    axis: int

    def gguf_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[: self.axis], *shape[self.axis + 1 :])

    def to_gguf(self, tensor: np.ndarray) -> np.ndarray:
        return tensor.squeeze(self.axis)

    def from_gguf(self, tensor: np.ndarray) -> np.ndarray:
        return np.expand_dims(tensor, self.axis)


class Chain(Transform):
    first: SerializeAsAny[Transform]
    then: SerializeAsAny[Transform]

    def gguf_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return self.then.gguf_shape(self.first.gguf_shape(shape))

    def to_gguf(self, tensor: np.ndarray) -> np.ndarray:
        return self.then.to_gguf(self.first.to_gguf(tensor))

    def from_gguf(self, tensor: np.ndarray) -> np.ndarray:
        return self.first.from_gguf(self.then.from_gguf(tensor))


class PlusOne(Transform):
    """For norms that multiply by 1 + weight."""

    def to_gguf(self, tensor: np.ndarray) -> np.ndarray:
        return tensor + 1

    def from_gguf(self, tensor: np.ndarray) -> np.ndarray:
        return tensor - 1


class NegativeExp(Transform):
    def to_gguf(self, tensor: np.ndarray) -> np.ndarray:
        return -np.exp(tensor)

    def from_gguf(self, tensor: np.ndarray) -> np.ndarray:
        return np.log(-tensor)


def column_order(transform: Transform | None) -> ValueHeads | None:
    """The transform, if it puts a matrix's columns in another order."""
    return transform if isinstance(transform, ValueHeads) and transform.in_columns else None
