"""Changes between a tensor's form in transformers and its form in GGUF. Only the last three can round."""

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


class InRows(Transform):
    """A vector that GGUF holds as a matrix."""

    rows: int

    def gguf_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return self.rows, shape[0] // self.rows

    def to_gguf(self, tensor: np.ndarray) -> np.ndarray:
        return tensor.reshape(self.rows, -1)

    def from_gguf(self, tensor: np.ndarray) -> np.ndarray:
        return tensor.ravel()


class Share(Transform):
    """Some rows of a tensor that GGUF holds as several. `from_gguf` gives only these rows."""

    period: int  # The rows come in runs of this length: one for each head, say.
    spans: tuple[tuple[int, int], ...]  # The first span of every run, then the second of every run.
    by_head: bool = False  # Each run's rows are a matrix of their own.
    is_transposed: bool = False  # Each of those matrices is.

    def rows(self, count: int) -> np.ndarray:
        runs = np.arange(count).reshape(-1, self.period)
        return np.concatenate([runs[:, start:stop].ravel() for start, stop in self.spans])

    def gguf_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        runs, each = shape[0] // self.period, (sum(stop - start for start, stop in self.spans), *shape[1:])
        if not self.by_head:
            return runs * each[0], *each[1:]
        return runs, *(reversed(each) if self.is_transposed else each)

    def to_gguf(self, tensor: np.ndarray) -> np.ndarray:
        own = tensor[self.rows(len(tensor))]
        own = own.reshape(len(tensor) // self.period, -1, *tensor.shape[1:]) if self.by_head else own
        return own.swapaxes(1, 2) if self.is_transposed else own

    def from_gguf(self, tensor: np.ndarray) -> np.ndarray:
        own = tensor.swapaxes(1, 2) if self.is_transposed else tensor
        return own.reshape(-1, own.shape[-1]) if self.by_head else own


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


class Times(Transform):
    factor: float

    def to_gguf(self, tensor: np.ndarray) -> np.ndarray:
        return tensor * self.factor

    def from_gguf(self, tensor: np.ndarray) -> np.ndarray:
        return tensor / self.factor


class NegativeExp(Transform):
    def to_gguf(self, tensor: np.ndarray) -> np.ndarray:
        return -np.exp(tensor)

    def from_gguf(self, tensor: np.ndarray) -> np.ndarray:
        return np.log(-tensor)


def column_order(transform: Transform | None) -> ValueHeads | None:
    """The transform, if it puts a matrix's columns in another order."""
    return transform if isinstance(transform, ValueHeads) and transform.in_columns else None
