"""AWQ's scales, and the activation scales that depend on them. Encoding folds them into the weights."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Self

import numpy as np

from cluster.documents import Value
from cluster.outputs import Context, Output, Ref
from quantfleet_kernels.formats import ALL_FORMATS, KERNEL_REVISION, Format, input_scale, tensor_scale
from workers.data.windows import pack_array
from workers.stages.quantize import Values
from workers.statistics.folding import Folding, Scales, channels_of
from workers.statistics.importance import Importance, ImportanceReader
from workers.statistics.sums import load_sums
from workers.tensors import StoredTensor

_SAMPLED_ROWS = 256


class Consumer(Value):
    values: Values
    importance: Importance
    format: str
    stands_for: float  # How many matrices of its kind, if only some of the experts are sampled.


class Norm(Value):
    """A producer that is stored in too few bits to take just any scale."""

    source: StoredTensor
    offset: float  # It multiplies by offset + weight.
    format: str


def _round_trip(fmt: Format, rows: np.ndarray, importance: np.ndarray | None = None) -> np.ndarray:
    from quantfleet_kernels.encode import codec_for, encode

    scale = tensor_scale(fmt, np.abs(rows).max())
    return codec_for(fmt, rows.shape[1]).decode(encode(rows, fmt, importance, scale)) * np.float32(scale)


class SearchScales(Output):
    stage = "quantize"

    consumers: tuple[Consumer, ...]
    norm: Norm | None
    head_size: int
    repeats: int
    limit: float
    kernel_revision: int = KERNEL_REVISION

    @classmethod
    def build(cls, batch: Sequence[Self], context: Context) -> Iterator[tuple[Self, Scales]]:
        importances = ImportanceReader(context)
        for output in batch:
            scales = output._storable(output._search(importances, context), context)
            yield output, Scales(array=context.blobs.put(pack_array(scales)))

    def _search(self, importances: ImportanceReader, context: Context) -> np.ndarray:
        from quantfleet_kernels import smoothing

        samples = []
        for each in self.consumers:
            matrix = each.values.folded(context)
            rows = matrix[np.random.default_rng(0).permutation(len(matrix))[:_SAMPLED_ROWS]]
            importance, fmt = importances.read_or_even(each.importance), ALL_FORMATS[each.format]
            share = each.stands_for * len(matrix) / len(rows)
            samples.append(smoothing.Consumer(rows, share, importance, partial(_round_trip, fmt)))
        channels = channels_of(
            self.consumers[0].importance.columns // self.repeats, self.head_size, self.repeats
        )
        return smoothing.search_scales(samples, channels, self.limit)

    def _storable(self, scales: np.ndarray, context: Context) -> np.ndarray:
        """Nudge each scale so that the folded norm is a number of its type. Then folding loses nothing."""
        if self.norm is None:
            return scales
        offset = np.float32(self.norm.offset)
        gains = self.norm.source.read(context) + offset
        folded = _round_trip(ALL_FORMATS[self.norm.format], (gains / scales - offset)[None])[0] + offset
        nudged = np.divide(gains, folded, out=np.ones_like(gains), where=folded != 0)
        return np.where((nudged > scales / 1.5) & (nudged < scales * 1.5), nudged, np.float32(1))


class InputScale(Value):
    multiplier: float


class ScaleInputs(Output):
    """One activation scale for all that read an input. Experts share theirs, so a cold one has one too."""

    stage = "quantize"

    sums: Ref
    foldings: dict[str, Folding | None]  # By module: each expert, or the one matrix.

    def make(self, context: Context) -> InputScale:
        sums, peak = load_sums(self.sums, context), 0.0
        for module in self.foldings.keys() & sums.keys():
            folding = self.foldings[module]
            peak = max(peak, float((sums[module].peaks / (folding.load(context) if folding else 1)).max()))
        return InputScale(multiplier=input_scale(peak))
