"""Makes one GGUF of an ingested source again, for llama.cpp to load. No tensor is read or copied."""

from cluster.blobs import Blob
from cluster.outputs import Context, Output
from workers.containers.gguf.header import padding
from workers.tensors import StoredFile, StoredTensor, stored_bytes


class Rejoin(Output):
    stage = "ingest"

    header: Blob
    tensors: dict[str, StoredTensor]  # In the header's order.

    def make(self, context: Context) -> StoredFile:
        gaps, position = {}, self.header.size
        for name, tensor in self.tensors.items():
            gaps[name] = padding(position)
            position += gaps[name] + stored_bytes(tensor.type, tensor.shape)
        size = position + padding(position)
        # It is never published, so nothing needs its digest.
        return StoredFile(sha256="", size=size, header=self.header, tensors=self.tensors, gaps=gaps)
