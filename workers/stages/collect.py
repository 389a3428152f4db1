"""Measures how strongly each input column of each matrix, and of each attention, is driven by calibration."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Self

import numpy as np

from cluster.blobs import Blob
from cluster.errors import InputError
from cluster.outputs import Context, Output, Ref
from workers.stages.passes import Hidden, Pass, running
from workers.statistics.replay import BlockInputs
from workers.statistics.sums import StoredSums, Sums, add_sums, load_sums, store_sums

if TYPE_CHECKING:
    from torch import Tensor

    from workers.model.runner import BlockRunner


class Collected(StoredSums):
    windows: Blob | None  # As in a Hidden. Nothing follows the last range.


class Merged(StoredSums):
    tokens: dict[str, int]  # How many reached each module.


class _Totals:
    """They stay on the device until the end."""

    def __init__(self) -> None:
        self._squares: dict[str, Tensor] = {}
        self._peaks: dict[str, Tensor] = {}
        self._tokens: Counter[str] = Counter()

    def add(self, module: str, arguments: tuple["Tensor", ...]) -> None:
        inputs = arguments[0].flatten(0, -2)
        squares, peaks = inputs.square().sum(dim=0).double(), inputs.abs().amax(dim=0)
        self._squares[module] = self._squares.get(module, 0) + squares
        self._peaks[module] = peaks.maximum(self._peaks.get(module, peaks))
        self._tokens[module] += len(inputs)

    def sums(self) -> Iterator[tuple[str, Sums]]:
        for module, tokens in self._tokens.items():
            squares, peaks = (found[module].float().cpu().numpy() for found in (self._squares, self._peaks))
            if not np.isfinite(squares).all():
                raise InputError(f"The inputs of {module} overflow. The model's weights are damaged.")
            yield module, Sums(squares, peaks, np.array(tokens, np.float32))


class Collect(Pass):
    """What a pass keeps is two outputs, so that asking for the inputs later changes no key of the sums."""

    stage = "collect"
    revision = 3

    keeps: tuple[int, ...] | None = None  # The blocks whose inputs it keeps. None keeps the sums.

    @classmethod
    def build(cls, batch: Sequence[Self], context: Context) -> Iterator[tuple[Self, Collected | BlockInputs]]:
        first = batch[0]  # A task's outputs are all of one pass.
        with running(first.network, first.weights, context) as runner:
            collected, inputs = first._collect(
                runner, context, {n for each in batch for n in each.keeps or ()}
            )
        for output in batch:
            kept = {block: inputs.blocks[block] for block in output.keeps or ()}
            yield (
                output,
                collected if output.keeps is None else BlockInputs(windows=inputs.windows, blocks=kept),
            )

    def _collect(
        self, runner: "BlockRunner", context: Context, keeps: set[int]
    ) -> tuple[Collected, BlockInputs]:
        totals, kept, states = _Totals(), {}, self.begin(runner, context)
        for block in runner.blocks(self.blocks):
            if block in keeps and block == self.first_block and isinstance(self.start, Ref):
                kept[block] = context.load(self.start, Hidden).windows  # They are in the store already.
            elif block in keeps:
                kept[block] = runner.store(states, halved=True)
            measured = {
                each.module for each in self.weights.tensors.values() if each.measured and each.block == block
            }
            with runner.watching(measured, totals.add), runner.watching_caches(block, totals.add):
                states = [runner.step(block, state) for state in states]
        if self.is_last:
            for window in (head_inputs := [runner.head_inputs(state) for state in states]):
                totals.add(self.network.head, (window,))
            kept |= (
                {self.end_block: runner.store(head_inputs, halved=True)} if self.end_block in keeps else {}
            )
        windows = None if self.is_last else runner.store(states, halved=True)
        collected = Collected(sums=store_sums(dict(totals.sums()), context), windows=windows)
        return collected, BlockInputs(windows=len(states), blocks=kept)


class MergeShards(Output):
    """Adds up one range's statistics over all shards, always in the same order."""

    stage = "collect"

    shards: tuple[Ref, ...]

    def make(self, context: Context) -> Merged:
        merged = add_sums([load_sums(shard, context) for shard in self.shards])
        tokens = {module: int(sums.tokens) for module, sums in merged.items()}
        return Merged(sums=store_sums(merged, context), tokens=tokens)
