"""Measures how strongly each input column of each matrix is driven by the calibration text."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Literal, Self

import numpy as np

from cluster.blobs import Blob
from cluster.errors import InputError
from cluster.outputs import Context, Output, Ref
from workers.stages.passes import Hidden, Pass, running
from workers.statistics.replay import BlockInputs, loop_of
from workers.statistics.sums import StoredSums, Sums, add_sums, load_sums, store_sums

if TYPE_CHECKING:
    from torch import Tensor

    from workers.model.runner import BlockRunner


class Collected(Hidden, StoredSums):
    pass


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

    keeps: Literal["sums", "inputs"] = "sums"

    @classmethod
    def build(cls, batch: Sequence[Self], context: Context) -> Iterator[tuple[Self, Collected | BlockInputs]]:
        first = batch[0]  # A task's outputs are all of one pass.
        with running(first.network, first.weights, context) as runner:
            collected, inputs = first._collect(runner, context, any(each.keeps == "inputs" for each in batch))
        for output in batch:
            yield output, collected if output.keeps == "sums" else inputs

    def _collect(
        self, runner: "BlockRunner", context: Context, keeps_inputs: bool
    ) -> tuple[Collected, BlockInputs]:
        totals, blocks, mixtures, states = _Totals(), {}, dict[str, Blob](), self.begin(runner, context)
        routed: dict[str, list[tuple[Tensor, ...]]] = defaultdict(list)
        for block in runner.blocks(self.blocks):
            if keeps_inputs:
                blocks[block] = runner.store(states)
            measured = {
                each.module for each in self.weights.tensors.values() if each.measured and each.block == block
            }
            loops = [loop_of(n) for n in runner.skeleton.mixtures if self.network.block_of(n) == block]
            with (
                runner.watching(measured, totals.add),
                runner.watching(loops if keeps_inputs else (), lambda loop, seen: routed[loop].append(seen)),
            ):
                states = [runner.step(block, state) for state in states]
            mixtures |= {name: runner.store(routed.pop(name)) for name in list(routed)}
        head_inputs = [runner.head_inputs(state) for state in states] if self.is_last else []
        for window in head_inputs:
            totals.add(self.network.head, (window,))
        windows = runner.store(head_inputs or states)
        head = windows if head_inputs else None
        inputs = BlockInputs(windows=len(states), blocks=blocks, mixtures=mixtures, head=head)
        return Collected(sums=store_sums(dict(totals.sums()), context), windows=windows), inputs


class MergeShards(Output):
    """Adds up one range's statistics over all shards, always in the same order."""

    stage = "collect"

    shards: tuple[Ref, ...]

    def make(self, context: Context) -> Merged:
        merged = add_sums([load_sums(shard, context) for shard in self.shards])
        tokens = {module: int(sums.tokens) for module, sums in merged.items()}
        return Merged(sums=store_sums(merged, context), tokens=tokens)
