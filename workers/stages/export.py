"""Lays out the files that users get, and hashes them. It only joins results, and never rounds again.

A file is a header and a list of pieces that are in the store already. It is whole only in a release.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from pydantic import SerializeAsAny

from cluster.blobs import Blob, Span
from cluster.documents import Value
from cluster.outputs import Context, Output, Ref
from cluster.packs import Packer
from workers.containers.base import Container, Field
from workers.encodings import EncodedTensor, Encodings, Outcome
from workers.model.stacks import unstack
from workers.stages.static_scales import StaticScale
from workers.tensors import Batch, StoredFile, StoredTensor, TensorEntry


class Outcomes(Value):
    outcomes: dict[str, Outcome]


class ExportedFile(StoredFile, Outcomes):
    # For each of the source's tensors, by Slot.key. None unless it was quantized.
    row_sizes: dict[str, Span | None]


@dataclass(frozen=True, slots=True)  # Not a Value: a large model's safetensors have 100,000.
class Part:
    source: Ref | Batch  # Encodings, or the source's tensors as they are.
    field: Field = "rows"
    index: int | None = None  # None takes the whole batch, as a stack of experts does.
    key: str | None = None  # Of the tensor's Slot, if that is not the entry's name.

    def tensors(self, context: Context) -> Iterator[tuple["Part", StoredTensor | EncodedTensor]]:
        whole = self.source if isinstance(self.source, Batch) else context.load(self.source, Encodings)
        chosen = whole.tensors if self.index is None else [whole.tensors[self.index]]
        return ((self, tensor) for tensor in chosen)


class Export(Output):
    """A GGUF part, or a shard of safetensors."""

    stage = "export"
    revision = 2

    container: SerializeAsAny[Container]
    header: Blob
    size: int
    # Between them, these fill every entry of the header.
    parts: dict[str, tuple[Part, ...]]
    numbers: dict[str, tuple[float, ...]]
    static_scales: dict[str, Ref]

    def _pack_numbers(self, entries: list[TensorEntry], context: Context) -> dict[str, Span]:
        scales = {name: (context.load(ref, StaticScale).number,) for name, ref in self.static_scales.items()}
        numbers, places = self.numbers | scales, {}
        with Packer(context.blobs) as packer:
            for entry in (entry for entry in entries if entry.name in numbers):
                array = np.array(numbers[entry.name], "<i8" if entry.type == "I64" else "<f4")
                places[entry.name] = packer.add(array.tobytes())
            spans = packer.finish()
        return {name: spans[place] for name, place in places.items()}

    def make(self, context: Context) -> ExportedFile:
        header = context.blobs.get(self.header)
        # The header is read back, so that tensors lie where a runtime will look for them.
        listed = self.container.read_header(
            lambda at, count: header[at : at + count], self.size, "The export"
        )
        pieces = {name: (span,) for name, span in self._pack_numbers(listed, context).items()}
        tensors, gaps, outcomes, position = {}, dict[str, int](), dict[str, Outcome](), len(header)
        row_sizes: dict[str, Span | None] = {}
        for whole in listed:
            parts = self.parts.get(whole.name, ())
            found = (each for part in parts for each in part.tensors(context))
            for entry in unstack(whole) if parts and parts[0].index is None else [whole]:
                own: tuple[Span, ...] = pieces.get(entry.name, ())
                part, tensor = (None, None) if own else next(found)
                if isinstance(tensor, StoredTensor):
                    own, row_sizes[entry.name] = tensor.pieces, None
                elif part and tensor:
                    own, key = tensor.fields.get(part.field, ()), part.key or entry.name
                    row_sizes[key] = tensor.row_sizes
                    outcomes |= {key: tensor.outcome} if tensor.outcome else {}
                if sum(piece.size for piece in own) != entry.size:
                    raise RuntimeError(
                        f"The pieces of {entry.name} are not of the size that the header gives."
                    )
                tensors[entry.name] = StoredTensor(type=entry.type, shape=entry.shape, pieces=own)
                gaps |= {entry.name: entry.offset - position} if entry.offset != position else {}
                position = entry.offset + entry.size
        facts = {"size": self.size, "header": self.header, "tensors": tensors, "gaps": gaps}
        return ExportedFile(sha256="", outcomes=outcomes, row_sizes=row_sizes, **facts).hashed(context)
