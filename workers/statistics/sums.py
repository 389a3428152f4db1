"""How strongly each input column of each module is driven, in transformers' order of columns."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from safetensors import numpy as safetensors

from cluster.blobs import Blob
from cluster.documents import Value
from cluster.outputs import Context, Ref


class Sums(NamedTuple):
    """Over the tokens that reached a module."""

    squares: np.ndarray  # float32 [columns]
    peaks: np.ndarray  # float32 [columns]: the largest magnitudes.
    tokens: np.ndarray  # float32 []


class StoredSums(Value):
    sums: Blob  # By module. One that no token reached is absent.


def store_sums(by_module: dict[str, Sums], context: Context) -> Blob:
    arrays = {
        f"{name}/{key}": each for name, sums in by_module.items() for key, each in sums._asdict().items()
    }
    return context.blobs.put(safetensors.save(arrays))


def load_sums(source: Ref, context: Context) -> dict[str, Sums]:
    arrays = safetensors.load(context.blobs.get(context.load(source, StoredSums).sums))
    modules = dict.fromkeys(name.partition("/")[0] for name in arrays)
    return {module: Sums(*(arrays[f"{module}/{key}"] for key in Sums._fields)) for module in modules}


def add_sums(shards: Sequence[dict[str, Sums]]) -> dict[str, Sums]:
    """The order of `shards` decides the rounding."""
    totals = {}
    for module in sorted({module for shard in shards for module in shard}):
        squares, peaks, tokens = zip(*(shard[module] for shard in shards if module in shard), strict=True)
        totals[module] = Sums(
            np.array(np.sum(squares, axis=0, dtype=np.float64), np.float32),
            np.max(peaks, axis=0),
            np.array(np.sum(tokens, dtype=np.float64), np.float32),
        )
    return totals
