"""AWQ's scales. Encoding folds them into the weights."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Self

import numpy as np

from cluster.documents import Value
from cluster.outputs import Context, Output
from quantfleet_kernels.formats import ALL_FORMATS, KERNEL_REVISION, Format, tensor_scale
from workers.data.windows import pack_array
from workers.statistics.folding import Scales, channels_of
from workers.statistics.importance import Importance, ImportanceReader
from workers.tensors import StoredTensor
from workers.values import Values

_SAMPLED_ROWS = 256


class Consumer(Value):
    values: Values
    index: int  # In their batch.
    importance: Importance
    format: str
    stands_for: float  # How many matrices of its kind, if only some of the experts are sampled.
    has_int8_inputs: bool = False  # Under one scale for each token.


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
    experts: int  # Where each expert has a fold of its own, it is repeated for the consumers' neighbours.
    norm: Norm | None
    head_size: int
    repeats: int
    limit: float
    gently: bool = False  # For a runtime that rounds its inputs to eight bits, in the format's blocks.
    kernel_revision: int = KERNEL_REVISION

    @classmethod
    def build(cls, batch: Sequence[Self], context: Context) -> Iterator[tuple[Self, Scales]]:
        importances = ImportanceReader(context)
        for output in batch:
            found = (output._search(expert, importances, context) for expert in range(output.experts))
            scales = np.stack([output._storable(each, context) for each in found])
            yield output, Scales(array=context.blobs.put(pack_array(scales)))

    def _search(self, expert: int, importances: ImportanceReader, context: Context) -> np.ndarray:
        from quantfleet_kernels import smoothing

        samples = []
        for each in self.consumers:
            matrix = each.values.folded(each.index + expert, context)
            rows = matrix[np.random.default_rng(0).permutation(len(matrix))[:_SAMPLED_ROWS]]
            importance = importances.read_or_even(each.importance, each.values.batch, each.index + expert)
            fmt = ALL_FORMATS[each.format]
            share = each.stands_for * len(matrix) / len(rows)
            input_block = fmt.block_size if self.gently else rows.shape[1] if each.has_int8_inputs else None
            samples.append(
                smoothing.Consumer(rows, share, importance, partial(_round_trip, fmt), input_block)
            )
        channels = channels_of(
            self.consumers[0].values.batch.columns // self.repeats, self.head_size, self.repeats
        )
        return smoothing.search_scales(samples, channels, self.limit, gently=self.gently)

    def _storable(self, scales: np.ndarray, context: Context) -> np.ndarray:
        """Nudge each scale so that the folded norm is a number of its type. Then folding loses nothing."""
        if self.norm is None:
            return scales
        offset = np.float32(self.norm.offset)
        gains = self.norm.source.read(context) + offset
        folded = _round_trip(ALL_FORMATS[self.norm.format], (gains / scales - offset)[None])[0] + offset
        nudged = np.divide(gains, folded, out=np.ones_like(gains), where=folded != 0)
        return np.where((nudged > scales / 1.5) & (nudged < scales * 1.5), nudged, np.float32(1))
