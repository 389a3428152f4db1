"""Writes a source's vision tower as an mmproj file."""

from collections.abc import Iterator
from itertools import accumulate, pairwise

import numpy as np

from cluster.blobs import Blob
from cluster.errors import InputError
from cluster.outputs import Context, Output
from workers.containers.gguf.mmproj.tower import CHANGES
from workers.stages.dequantize import store_floats
from workers.stages.rejoin import joined_gguf
from workers.tensors import StoredFile, StoredTensor, TensorInfo, piece_rows


class ExportProjector(Output):
    stage = "export"

    header: Blob
    size: int
    table: tuple[TensorInfo, ...]
    sources: dict[str, tuple[StoredTensor, str]]  # By name in the file: the source's tensor, and its change.

    def _pieces(self, entry: TensorInfo, context: Context) -> Iterator[np.ndarray]:
        name, type_name, shape = entry
        source, change = self.sources[name]
        rows = np.ascontiguousarray(CHANGES[change](source.read(context))).reshape(-1, shape[-1])
        if type_name == "F16" and (peak := max(rows.max(), -rows.min())) > np.finfo(np.float16).max:
            raise InputError(
                f"The tower's {name} reaches {peak:g}, too much for F16. Pass --mmproj-type BF16."
            )
        yield from (rows[start:end] for start, end in pairwise(accumulate(piece_rows(shape), initial=0)))

    def make(self, context: Context) -> StoredFile:
        made = {entry[0]: (*entry[1:], self._pieces(entry, context)) for entry in self.table}
        tensors = store_floats(made, context, "in the mmproj file").tensors
        return joined_gguf(self.header, tensors).hashed(context)
