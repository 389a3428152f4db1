"""Writes the files that users get. It only joins results, and never rounds again."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from cluster.blobs import Blob, Span
from cluster.documents import Value, sha256_hex
from cluster.outputs import Context
from cluster.parallel import map_in_order
from workers.stages.quantize import EncodedTensor, Outcome
from workers.tensors import StoredTensor, TensorEntry, TensorFile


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
