"""Writes the files that users get. It only joins results, and never rounds again."""

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from cluster.blobs import Blob, Span
from cluster.documents import Value
from cluster.outputs import Context, Output, Ref
from cluster.parallel import map_in_order
from workers.containers.gguf_header import padding, read_gguf_header
from workers.containers.imatrix import Imatrix
from workers.stages.collect import load_imatrix
from workers.stages.quantize import EncodedTensor, Outcome
from workers.tensors import StoredTensor, TensorFile


class ExportedFile(TensorFile):
    file: Blob
    outcomes: dict[str, Outcome]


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
        inline: dict[Blob | Span, bytes] = {}
        pieces: dict[str, Sequence[Blob | Span]] = {}
        outcomes = {}
        for name, content in self.tensors.items():
            if isinstance(content, Ref):
                encoded = context.load(content, EncodedTensor)
                pieces[name], outcomes[name] = encoded.tensor.pieces, encoded.outcome
            else:
                data = np.array(content, "<f4").tobytes()
                pieces[name], inline[Blob.of(data)] = [Blob.of(data)], data

        def fetch(part: Blob | Span | bytes) -> bytes:
            return part if isinstance(part, bytes) else inline.get(part) or context.blobs.get(part)

        layout: list[Blob | Span | bytes] = [header]
        for parts in pieces.values():
            layout += [*parts, bytes(padding(sum(part.size for part in parts)))]
        file = context.blobs.put_stream(map_in_order(fetch, layout, max(2, context.blobs.store.streams)))
        # Evaluation finds tensors where the header says they are, as a runtime would.
        table = read_gguf_header(
            lambda start, length: header[start : start + length], file.size, "The export"
        )
        tensors = {}
        for entry in table.tensors:
            spans, offset = [], entry.offset
            for part in pieces[entry.name]:
                spans.append(Span(file=file, offset=offset, size=part.size, sha256=part.sha256))
                offset += part.size
            tensors[entry.name] = StoredTensor(type=entry.type, shape=entry.shape, pieces=tuple(spans))
        outcomes = {name: outcome for name, outcome in outcomes.items() if outcome != Outcome()}
        return ExportedFile(sha256=file.sha256, size=file.size, tensors=tensors, file=file, outcomes=outcomes)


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
