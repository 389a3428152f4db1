"""A matrix's importance: the mean squared input of each column, as measured here or given in an imatrix."""

from functools import cache, partial

import numpy as np

from cluster.blobs import Blob
from cluster.documents import Value
from cluster.outputs import Context, Ref
from workers.containers.gguf.imatrix import parse_imatrix
from workers.containers.gguf.transforms import ValueHeads
from workers.statistics.sums import load_sums
from workers.tensors import Batch


class Measured(Value):
    sums: Ref


class Given(Value):
    imatrix: Blob
    entry: str
    order: ValueHeads | None  # Set if GGUF has the columns in another order.


Importance = Measured | Given


class ImportanceReader:
    """Reads each source of importance once."""

    def __init__(self, context: Context) -> None:
        self._sums = cache(partial(load_sums, context=context))
        self._imatrix = parsed = cache(
            lambda blob: parse_imatrix(context.blobs.get(blob), f"Blob {blob.sha256}")
        )
        self._rows = cache(lambda blob, entry: parsed(blob).importance(entry))

    def read(self, wanted: Importance, batch: Batch, index: int) -> np.ndarray | None:
        """In transformers' order of columns. None if no token reached the matrix."""
        if isinstance(wanted, Measured):
            sums = self._sums(wanted.sums).get(batch.modules[index])
            return sums and sums.squares / sums.tokens
        imatrix, expert = self._imatrix(wanted.imatrix), (batch.first_expert or 0) + index
        rows = self._rows(wanted.imatrix, wanted.entry).reshape(-1, batch.columns)
        counts = imatrix.counts[wanted.entry]
        if batch.first_expert is None and len(rows) > 1:  # Latent attention has a row for each head.
            return rows.mean(axis=0)
        if not counts[expert % len(counts)]:
            return None
        row = rows[expert % len(rows)]
        return wanted.order.from_gguf(row) if wanted.order else row

    def read_or_even(self, wanted: Importance, batch: Batch, index: int) -> np.ndarray:
        found = self.read(wanted, batch, index)
        return np.ones(batch.columns, np.float32) if found is None else found
