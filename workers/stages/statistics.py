"""What solvers read of the calibration: a matrix's importance, and the scales that AWQ chose."""

from functools import cache, partial

import numpy as np

from cluster.blobs import Blob
from cluster.documents import Value
from cluster.outputs import Context, Ref
from workers.architectures.transforms import ValueHeads
from workers.data.windows import unpack_array
from workers.stages.collect import load_imatrix


class Importance(Value):
    imatrix: Ref | Blob
    entry: str
    columns: int
    expert: int | None = None
    unshuffle: ValueHeads | None = None  # Set if the columns are wanted in transformers' order.


class Imatrices:
    """Reads each one once."""

    def __init__(self, context: Context) -> None:
        self._load = cache(partial(load_imatrix, context=context))

    def importance(self, wanted: Importance) -> np.ndarray:
        rows = self._load(wanted.imatrix).importance(wanted.entry).reshape(-1, wanted.columns)
        row = rows[(wanted.expert or 0) % len(rows)]
        return wanted.unshuffle.from_gguf(row) if wanted.unshuffle else row

    def is_cold(self, wanted: Importance) -> bool:
        counts = self._load(wanted.imatrix).counts[wanted.entry]
        return not counts[(wanted.expert or 0) % len(counts)]


class Scales(Value):
    array: Blob


def channels_of(count: int, head_size: int, repeats: int) -> np.ndarray:
    """The producer's output behind each of a consumer's columns."""
    return np.arange(count).reshape(-1, 1, head_size).repeat(repeats, axis=1).ravel()


class Folding(Value):
    scales: Ref  # Scales
    head_size: int = 1
    repeats: int = 1

    def load(self, context: Context) -> np.ndarray:
        scales = unpack_array(context.blobs.get(context.load(self.scales, Scales).array))
        return scales[channels_of(len(scales), self.head_size, self.repeats)]
