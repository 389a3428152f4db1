"""Writes the calibration's importance matrix in both of llama.cpp's forms."""

from collections.abc import Iterator, Sequence
from typing import Self

from cluster.blobs import Blob
from cluster.documents import Value
from cluster.outputs import Context, Output, Ref
from workers.containers.gguf.imatrix import Imatrix
from workers.stages.collect import load_imatrix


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
