"""What quantizing leaves in the store: each tensor's bytes, just as its container's files will hold them."""

from cluster.blobs import Span
from cluster.documents import Value
from workers.containers.base import Field
from workers.tensors import StoredTensor


class Outcome(Value):
    """What the solver met that the plan could not know."""

    method: str | None = None  # Set if it is not the planned one.
    notes: tuple[str, ...] = ()


class EncodedTensor(Value):
    fields: dict[Field, tuple[Span, ...]]
    outcome: Outcome | None
    row_sizes: Span | None  # If it is quantized: the root mean square of each row that it stands for.


class Encodings(Value):
    type: str
    shape: tuple[int, ...]
    tensors: tuple[EncodedTensor, ...]  # One for each of a Batch.

    def rows(self, index: int) -> StoredTensor:
        """For a tensor that is in ggml's layout."""
        return StoredTensor(type=self.type, shape=self.shape, pieces=self.tensors[index].fields["rows"])
