"""The scales that AWQ chose for one fold, as its producer and its consumers each need them."""

import numpy as np

from cluster.blobs import Blob
from cluster.documents import Value
from cluster.outputs import Context, Ref
from workers.data.windows import unpack_array


class Scales(Value):
    array: Blob  # A row for each expert of a batch, or one that all share.


def channels_of(count: int, head_size: int, repeats: int) -> np.ndarray:
    """The producer's output behind each of a consumer's columns."""
    return np.arange(count).reshape(-1, 1, head_size).repeat(repeats, axis=1).ravel()


class Folding(Value):
    scales: Ref  # Scales
    head_size: int = 1
    repeats: int = 1

    def load(self, index: int, context: Context) -> np.ndarray:
        rows = unpack_array(context.blobs.get(context.load(self.scales, Scales).array))
        scales = rows[index % len(rows)]
        return scales[channels_of(len(scales), self.head_size, self.repeats)]
