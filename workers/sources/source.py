"""A model pinned to exact files, described without its weights."""

from typing import Literal

from cluster.blobs import Blob
from cluster.documents import Value
from workers.tensors import TensorEntry


class RemoteFile(Value):
    """A file where the user keeps it: in a folder, on S3 or on the Hub."""

    name: str
    location: str
    size: int
    stamp: str  # Changes whenever the contents do.
    sha256: str | None = None  # Known in advance only on the Hub.

    @property
    def identity(self) -> str:
        return self.sha256 or f"{self.location}@{self.stamp}"


class WeightFile(RemoteFile):
    tensors: tuple[TensorEntry, ...]


class Adapter(Value):
    """A LoRA adapter. Its tensors are in the last of the source's weights files."""

    config: Blob
    base: str | None  # With its revision, if it has one. None if the weights lay beside the adapter.


class Source(Value):
    kind: Literal["hub", "folder", "s3"]
    id: str  # The Hub id, or the last part of the path.
    revision: str | None
    weights: tuple[WeightFile, ...]
    side_files: dict[str, Blob]  # The small files that were read.
    unused_files: tuple[str, ...]
    gguf_metadata: Blob | None = None  # Set for a GGUF source: its header, less the tensors.
    license: str | None = None
    adapter: Adapter | None = None
    has_own_head: bool = False  # Set if a saved head was seen to differ from the embeddings.
