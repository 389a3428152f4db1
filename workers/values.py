"""The numbers to encode: source tensors, with AWQ's scales folded in, in a container's form."""

from collections.abc import Iterator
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

    def inputs_as_stored(self, inputs: "Tensor", index: int, context: Context) -> "Tensor":
        """From what the source's matrix reads, [tokens, columns], to what these numbers would."""
        if self.consumes:
            inputs = inputs / inputs.new_tensor(self.consumes.load(index, context))
        order = column_order(self.to_gguf)
        return inputs[:, order.to_gguf(np.arange(inputs.shape[1]))] if order else inputs

    def gradients_as_stored(self, gradients: "Tensor", index: int, context: Context) -> "Tensor":
        """Likewise for the gradients at its outputs, [tokens, rows]."""
        if self.produces:
            gradients = gradients * gradients.new_tensor(self.produces.load(index, context))
        if self.to_gguf and not column_order(self.to_gguf):
            return gradients[:, self.to_gguf.to_gguf(np.arange(gradients.shape[1])).ravel()]
        return gradients

    def pieces(self, index: int, context: Context) -> Iterator[np.ndarray]:
        if self.is_as_stored:
            yield from self.batch.tensors[index].read_pieces(context)
            return
        whole = self.folded(index, context)
        whole = self.to_gguf.to_gguf(whole) if self.to_gguf else whole
        yield from np.split(whole.reshape(-1, whole.shape[-1]), np.cumsum(piece_rows(whole.shape))[:-1])
