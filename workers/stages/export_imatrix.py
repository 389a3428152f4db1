"""Writes the calibration's importance matrix in both of llama.cpp's forms."""

import numpy as np

from cluster.blobs import Blob
from cluster.documents import Value
from cluster.outputs import Context, Output, Ref
from workers.containers.gguf.imatrix import Imatrix
from workers.containers.gguf.transforms import ValueHeads
from workers.statistics.sums import Sums, load_sums


class ImatrixFiles(Value):
    gguf: Blob
    legacy: Blob


class ImatrixEntry(Value):
    modules: tuple[str, ...]  # One, or one for each expert.
    columns: int
    order: ValueHeads | None


class ExportImatrix(Output):
    stage = "export"

    ranges: tuple[Ref, ...]
    entries: dict[str, ImatrixEntry]  # By GGUF name.
    width: int
    head: str  # Every token reaches this module.
    datasets: tuple[str, ...]

    def make(self, context: Context) -> ImatrixFiles:
        found = {name: each for ref in self.ranges for name, each in load_sums(ref, context).items()}
        squares, counts = {}, {}
        for name, entry in self.entries.items():
            zeros = np.zeros(entry.columns, np.float32)
            stack = [found.get(module, Sums(zeros, zeros, zeros[0])) for module in entry.modules]
            rows, counts[name] = np.stack([s.squares for s in stack]), np.stack([s.tokens for s in stack])
            squares[name] = entry.order.to_gguf(rows) if entry.order else rows
        whole = Imatrix(
            squares, counts, int(found[self.head].tokens) // self.width, self.width, self.datasets
        )
        put = context.blobs.put
        return ImatrixFiles(gguf=put(whole.to_gguf()), legacy=put(whole.to_legacy()))
