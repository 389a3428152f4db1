"""Calibrates with llama-imatrix: a run for each shard of windows, their sum, and that as our statistics."""

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from cluster.blobs import Blob
from cluster.documents import Value
from cluster.outputs import Context, Output, Ref
from workers.containers.gguf.imatrix import Imatrix, parse_imatrix
from workers.runtimes.llama_tools import collect_imatrix
from workers.stages.collect import Merged
from workers.stages.export_imatrix import ImatrixFiles
from workers.stages.verify import InRuntime, on_disk
from workers.statistics.sums import Sums, store_sums


class StoredImatrix(Value):
    gguf: Blob


def _load(source: Ref, context: Context) -> Imatrix:
    return parse_imatrix(context.blobs.get(context.load(source, StoredImatrix).gguf), "An imatrix shard")


class CollectInLlamaCpp(InRuntime):
    stage = "collect"

    text: Blob
    parse_special: bool
    width: int
    first: int
    count: int

    def make(self, context: Context) -> StoredImatrix:
        runtime, text = self.installed(), context.blobs.get(self.text)
        which = self.width, range(self.first, self.first + self.count), self.parse_special
        with on_disk(self.files, context) as folder:
            saved = collect_imatrix(runtime, folder / min(self.files), text, *which, context.threads)
        # Written again, without the scratch folder's name and the statistics that newer builds add.
        return StoredImatrix(
            gguf=context.blobs.put(parse_imatrix(saved, "What llama-imatrix wrote").to_gguf())
        )


class MergeImatrices(Output):
    stage = "collect"

    shards: tuple[Ref, ...]
    width: int
    count: int
    datasets: tuple[str, ...]

    def make(self, context: Context) -> ImatrixFiles:
        sums, counts = dict[str, np.ndarray](), dict[str, np.ndarray]()
        for shard in (_load(ref, context) for ref in self.shards):
            for name in shard.sums:
                sums[name] = sums.get(name, 0) + shard.sums[name].astype(np.float64)
                counts[name] = counts.get(name, 0) + shard.counts[name].astype(np.float64)
        whole, put = Imatrix(sums, counts, self.count, self.width, self.datasets), context.blobs.put
        return ImatrixFiles(gguf=put(whole.to_gguf()), legacy=put(whole.to_legacy()))


class SumsOfImatrix(Output):
    """A range of blocks, so that a task which quantizes one need not read the whole imatrix."""

    stage = "collect"

    imatrix: Ref
    stacks: dict[str, tuple[str, ...]]  # By GGUF name: one module, or one for each expert.

    @classmethod
    def build(cls, batch: Sequence[Self], context: Context) -> Iterator[tuple[Self, Merged]]:
        imatrix = _load(batch[0].imatrix, context)
        for output in batch:
            found = {}
            for name in filter(imatrix.sums.__contains__, output.stacks):
                modules = output.stacks[name]
                rows = imatrix.sums[name].reshape(len(modules), -1)
                counts = np.broadcast_to(imatrix.counts[name], len(modules))  # Attention heads share one.
                for module, squares, tokens in zip(modules, rows, counts, strict=True):
                    if tokens:  # An imatrix has no peaks, and no GGUF needs them.
                        found[module] = Sums(squares, squares[:0], np.array(tokens))
            reached = {module: int(sums.tokens) for module, sums in found.items()}
            yield output, Merged(sums=store_sums(found, context), tokens=reached)
