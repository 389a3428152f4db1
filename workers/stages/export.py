"""Writes the files that users get. It only joins results, and never rounds again."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Self

import numpy as np

from cluster.blobs import Blob, Span
from cluster.documents import Value, sha256_hex
from cluster.outputs import Context, Output, Ref
from cluster.parallel import map_in_order
from workers.architectures.stacks import unstack_gguf
from workers.containers.gguf_header import ALIGNMENT, parse_gguf
from workers.containers.imatrix import Imatrix
from workers.stages.collect import load_imatrix
from workers.stages.quantize import EncodedTensor, Outcome
from workers.tensors import StoredTensor, TensorEntry, TensorFile

_ENDLESS = 2**62  # Stands for the size of a file that is not written yet.


class Outcomes(Value):
    outcomes: dict[str, Outcome]


class ExportedFile(TensorFile, Outcomes):
    file: Blob
    row_sizes: dict[str, Blob | None]  # Of each tensor that was encoded.


# A stored piece to copy, or else what makes one.
Piece = Blob | Span | Callable[[], bytes]


def write_tensors(
    header: bytes,
    entries: Sequence[TensorEntry],
    pieces_of: Callable[[TensorEntry], Iterable[Piece]],
    encoded: dict[str, EncodedTensor],
    context: Context,
    alignment: int = 1,
) -> ExportedFile:
    """`entries` come from reading `header` back, so that tensors lie where a runtime will look for them."""
    runs: dict[str, list[tuple[int, int, str]]] = {entry.name: [] for entry in entries}

    def fetch(wanted: tuple[TensorEntry, Piece]) -> tuple[TensorEntry, bytes, str]:
        entry, piece = wanted
        if isinstance(piece, Blob | Span):
            return entry, context.blobs.get(piece), piece.sha256
        return entry, (data := piece()), sha256_hex(data)

    def chunks() -> Iterator[bytes]:
        yield header
        position = len(header)
        wanted = ((entry, piece) for entry in entries for piece in pieces_of(entry))
        for entry, data, sha256 in map_in_order(fetch, wanted, max(2, context.blobs.store.streams)):
            if not runs[entry.name]:
                yield bytes(entry.offset - position)
                position = entry.offset
            runs[entry.name].append((position, len(data), sha256))
            position += len(data)
            yield data
        yield bytes(-position % alignment)

    file = context.blobs.put_stream(chunks())
    tensors = {
        entry.name: StoredTensor(
            type=entry.type,
            shape=entry.shape,
            pieces=tuple(
                Span(file=file, offset=at, size=size, sha256=sha) for at, size, sha in runs[entry.name]
            ),
        )
        for entry in entries
    }
    return ExportedFile(
        sha256=file.sha256,
        size=file.size,
        tensors=tensors,
        file=file,
        outcomes={name: each.outcome for name, each in encoded.items() if each.outcome != Outcome()},
        row_sizes={name: each.row_sizes for name, each in encoded.items()},
    )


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


class ImatrixFiles(Value):
    gguf: Blob
    legacy: Blob


class ExportImatrix(Output):
    stage = "export"

    ranges: tuple[Ref, ...]
    datasets: tuple[str, ...]

    @classmethod
    def build(cls, batch: Sequence[Self], context: Context) -> Iterator[tuple[Self, ImatrixFiles]]:
        for output in batch:
            parts = [load_imatrix(ref, context) for ref in output.ranges]
            sums = {name: values for part in parts for name, values in part.sums.items()}
            counts = {name: values for part in parts for name, values in part.counts.items()}
            whole = Imatrix(sums, counts, parts[0].chunk_count, parts[0].chunk_size, output.datasets)
            put = context.blobs.put
            yield output, ImatrixFiles(gguf=put(whole.to_gguf()), legacy=put(whole.to_legacy()))
