"""Makes one GGUF of an ingested source again, for llama.cpp to load. No tensor is read or copied."""

from cluster.blobs import Blob
from cluster.outputs import Context, Output
from workers.containers.gguf.header import padding
from workers.tensors import StoredFile, StoredTensor, stored_bytes


def joined_gguf(header: Blob, tensors: dict[str, StoredTensor]) -> StoredFile:
    """The tensors, aligned, after a header that lists them in this order. It is not hashed."""
    gaps, position = {}, header.size
    for name, tensor in tensors.items():
        gaps[name] = padding(position)
        position += gaps[name] + stored_bytes(tensor.type, tensor.shape)
    return StoredFile(sha256="", size=position + padding(position), header=header, tensors=tensors, gaps=gaps)


class Rejoin(Output):
    stage = "ingest"

    header: Blob
    tensors: dict[str, StoredTensor]  # In the header's order.

    def make(self, context: Context) -> StoredFile:
        return joined_gguf(self.header, self.tensors)  # It is never published, so nothing needs its digest.
