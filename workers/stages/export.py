"""Writes the files that users get. It only joins results, and never rounds again."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
from pydantic import SerializeAsAny

from cluster.blobs import Blob, Span
from cluster.documents import Value, sha256_hex
from cluster.outputs import Context, Output, Ref
from cluster.parallel import map_in_order
from workers.containers.base import Container, Field
from workers.containers.safetensors.fields import field_pieces
from workers.stages.quantize import EncodedTensor, Outcome
from workers.stages.smooth import InputScale
from workers.tensors import StoredTensor, TensorEntry, TensorFile

# A stored piece to copy, or else what makes one.
Piece = Blob | Span | Callable[[], bytes]


class Outcomes(Value):
    outcomes: dict[str, Outcome]


class ExportedFile(TensorFile, Outcomes):
    file: Blob
    # For each of the source's tensors, by Slot.key. None unless it was quantized.
    row_sizes: dict[str, Blob | None]


class FieldOf(Value):
    result: Ref  # An EncodedTensor, or for an input divisor an InputScale.
    field: Field
    key: str  # Of the tensor's Slot.


class Export(Output):
    """A GGUF part, or a shard of safetensors."""

    stage = "export"

    container: SerializeAsAny[Container]
    header: Blob
    size: int
    # For each entry: part of an encoding, a tensor of the source as it is, or a few numbers.
    contents: dict[str, FieldOf | StoredTensor | tuple[float, ...]]

    def _pieces(self, entry: TensorEntry, context: Context) -> Iterable[Piece]:
        content = self.contents[entry.name]
        if isinstance(content, StoredTensor):
            return content.pieces
        if isinstance(content, tuple):
            return [np.array(content, "<i8" if entry.type == "I64" else "<f4").tobytes]
        if content.field == "input divisor":
            return [np.float32(1 / context.load(content.result, InputScale).multiplier).tobytes]
        tensor = context.load(content.result, EncodedTensor).tensor
        if content.field == "rows":
            return tensor.pieces
        return field_pieces(tensor, content.field, entry.type, context)

    def make(self, context: Context) -> ExportedFile:
        header = context.blobs.get(self.header)
        # The header is read back, so that tensors lie where a runtime will look for them.
        listed = self.container.read_header(
            lambda at, count: header[at : at + count], self.size, "The export"
        )
        entries = self.container.apart(listed)
        runs: dict[str, list[tuple[int, int, str]]] = {entry.name: [] for entry in entries}

        def fetch(wanted: tuple[TensorEntry, Piece]) -> tuple[TensorEntry, bytes, str]:
            entry, piece = wanted
            if isinstance(piece, Blob | Span):
                return entry, context.blobs.get(piece), piece.sha256
            return entry, (data := piece()), sha256_hex(data)

        def chunks() -> Iterator[bytes]:
            yield header
            position = len(header)
            wanted = ((entry, piece) for entry in entries for piece in self._pieces(entry, context))
            for entry, data, sha256 in map_in_order(fetch, wanted, max(2, context.blobs.store.streams)):
                if not runs[entry.name]:
                    yield bytes(entry.offset - position)
                    position = entry.offset
                runs[entry.name].append((position, len(data), sha256))
                position += len(data)
                yield data
            yield bytes(self.size - position)

        file = context.blobs.put_stream(chunks())
        tensors = {}
        for entry in entries:
            spans = (Span(file=file, offset=at, size=size, sha256=sha) for at, size, sha in runs[entry.name])
            tensors[entry.name] = StoredTensor(type=entry.type, shape=entry.shape, pieces=tuple(spans))
        contents = {entry.name: self.contents[entry.name] for entry in entries}
        copied = [name for name, each in contents.items() if isinstance(each, StoredTensor)]
        encoded = {
            each.key: context.load(each.result, EncodedTensor)
            for each in contents.values()
            if isinstance(each, FieldOf) and each.field in ("rows", "codes")
        }
        return ExportedFile(
            sha256=file.sha256,
            size=file.size,
            tensors=tensors,
            file=file,
            outcomes={key: each.outcome for key, each in encoded.items() if each.outcome != Outcome()},
            row_sizes=dict.fromkeys(copied) | {key: each.row_sizes for key, each in encoded.items()},
        )
