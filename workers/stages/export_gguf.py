"""Writes a GGUF file, or one part of it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Self

import numpy as np

from cluster.blobs import Blob
from cluster.outputs import Context, Output, Ref
from workers.architectures.stacks import unstack_gguf
from workers.containers.gguf.header import ALIGNMENT, parse_gguf
from workers.stages.export import ExportedFile, Piece, write_tensors
from workers.stages.quantize import EncodedTensor
from workers.tensors import TensorEntry

_ENDLESS = 2**62  # Stands for the size of a file that is not written yet.


class ExportGguf(Output):
    stage = "export"

    header: Blob
    tensors: dict[str, Ref | tuple[float, ...]]  # An EncodedTensor, or a short float32 vector.

    @classmethod
    def build(cls, batch: Sequence[Self], context: Context) -> Iterator[tuple[Self, ExportedFile]]:
        for output in batch:
            yield output, output._write(context)

    def _write(self, context: Context) -> ExportedFile:
        header = context.blobs.get(self.header)
        refs = {name: content for name, content in self.tensors.items() if isinstance(content, Ref)}
        encoded = {name: context.load(ref, EncodedTensor) for name, ref in refs.items()}

        def pieces_of(entry: TensorEntry) -> Iterable[Piece]:
            if entry.name in encoded:
                return encoded[entry.name].tensor.pieces
            return [np.array(self.tensors[entry.name], "<f4").tobytes]

        entries = unstack_gguf(parse_gguf(header, "The export", _ENDLESS).tensors)
        return write_tensors(header, entries, pieces_of, encoded, context, ALIGNMENT)
