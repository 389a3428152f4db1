"""The numbers to encode: source tensors, with AWQ's scales folded in, in a container's form."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np
from pydantic import SerializeAsAny

from cluster.documents import Value
from cluster.outputs import Context
from workers.containers.gguf.transforms import Transform, column_order
from workers.statistics.folding import Folding
from workers.tensors import Batch, piece_rows

if TYPE_CHECKING:
    from torch import Tensor

TokenMap = Callable[["Tensor"], "Tensor"]  # Of [tokens, channels].


def _token_map(multipliers: np.ndarray | None, order: Transform | None) -> TokenMap:
    def apply(tokens: "Tensor") -> "Tensor":
        tokens = tokens if multipliers is None else tokens * tokens.new_tensor(multipliers)
        return tokens[:, order.to_gguf(np.arange(tokens.shape[1])).ravel()] if order else tokens

    return apply


def input_map(consumes: Folding | None, order: Transform | None, index: int, context: Context) -> TokenMap:
    """From what the source's matrix reads to what its folded and reordered columns would."""
    return _token_map(1 / consumes.load(index, context) if consumes else None, order)


class Values(Value):
    batch: Batch
    from_gguf: SerializeAsAny[Transform] | None = None  # What a GGUF source has done to each.
    to_gguf: SerializeAsAny[Transform] | None = None
    consumes: Folding | None = None
    produces: Folding | None = None
    offset: float = 0  # A norm may multiply by offset + weight.

    @property
    def is_as_stored(self) -> bool:
        return self.from_gguf == self.to_gguf and not (self.consumes or self.produces)

    def folded(self, index: int, context: Context) -> np.ndarray:
        """In transformers' form."""
        whole = self.batch.tensors[index].read(context)
        whole = self.from_gguf.from_gguf(whole) if self.from_gguf else whole
        if self.consumes:
            whole *= self.consumes.load(index, context)
        if self.produces:
            whole.T[:] = (whole.T + self.offset) / self.produces.load(index, context) - self.offset
        return whole

    def unfolded(self, matrix: "Tensor", index: int, context: Context) -> "Tensor":
        """Undoes `folded`, in place."""
        if self.consumes:
            matrix /= matrix.new_tensor(self.consumes.load(index, context))
        if self.produces:
            matrix *= matrix.new_tensor(self.produces.load(index, context))[:, None]
        return matrix

    def gradient_map(self, index: int, context: Context) -> TokenMap:
        """From the gradients at the source's outputs to those at these numbers'."""
        order = None if column_order(self.to_gguf) else self.to_gguf
        return _token_map(self.produces.load(index, context) if self.produces else None, order)

    def pieces(self, index: int, context: Context) -> Iterator[np.ndarray]:
        if self.is_as_stored:
            yield from self.batch.tensors[index].read_pieces(context)
            return
        whole = self.folded(index, context)
        whole = self.to_gguf.to_gguf(whole) if self.to_gguf else whole
        yield from np.split(whole.reshape(-1, whole.shape[-1]), np.cumsum(piece_rows(whole.shape))[:-1])
