"""Rebuilds a block's Hessians from its stored inputs, so that they never cross the network."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain, repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cluster.blobs import Blob
from cluster.memory import release_free_memory
from cluster.outputs import Context
from quantfleet_kernels.drift import Regression, regress, stream_gain
from quantfleet_kernels.feedback import Factor, factorize
from quantfleet_kernels.moments import GradientMoments, InputMoments
from workers.data.windows import held_out_windows, probed_windows, unpack_array
from workers.model.runner import BlockRunner
from workers.model.states import State, floats_in
from workers.statistics.replay import BlockInputs, MatrixInput, MatrixOutput, Replay
from workers.values import input_map


class _Replaying:
    def __init__(self, replay: Replay, context: Context, device: torch.device) -> None:
        self._replay, self.runner = replay, BlockRunner(replay.network, replay.weights, context, device)
        self._held = self.runner.read_blocks(range(replay.first_block, replay.block + 1))
        self._starts = [
            unpack_array(context.blobs.get(shard))
            if isinstance(shard, Blob)
            else context.load(shard, BlockInputs)
            for shard in replay.shards
        ]
        self.count = sum(len(s) if isinstance(s, np.ndarray) else s.windows for s in self._starts)

    def holding(self) -> AbstractContextManager[Any]:
        """Two replays take turns in one skeleton."""
        return self.runner.skeleton.holding(self._held)

    def states(self) -> Iterator[State]:
        """Each window's, as it enters the block."""
        replay, runner = self._replay, self.runner
        shards = (
            runner.start(s) if isinstance(s, np.ndarray) else runner.load(s.blocks[replay.first_block])
            for s in self._starts
        )
        for state in chain.from_iterable(shards):
            with self.holding():
                for block in range(replay.first_block, replay.block):
                    state = runner.step(block, state)
            yield state

    def inputs(self, modules: set[str], state: State) -> dict[str, Tensor]:
        """What the modules read of one window. An idle expert is left out."""
        replay, runner = self._replay, self.runner
        with self.holding():
            if replay.block == replay.network.block_count:
                return dict.fromkeys(modules, runner.head_inputs(state))
            return runner.inputs_of(modules, partial(runner.step, replay.block, state))

    def through(self, modules: set[str], state: State) -> tuple[dict[str, Tensor], State]:
        """Like `inputs`, but it goes on to the state that leaves the block."""
        seen: dict[str, Tensor] = {}
        watching = self.runner.watching(
            modules, lambda name, read: seen.update({name: read[0].flatten(0, -2)})
        )
        with self.holding(), watching:
            return seen, self.runner.step(self._replay.block, state)

    def gradients(self, modules: set[str], state: State, seed: int) -> tuple[Tensor, dict[str, Tensor]]:
        with self.holding():
            return self.runner.gradients_at(modules, self._replay.block, state, seed)


def _stream(state: State) -> Tensor:
    return floats_in(state["result"])[0].flatten(0, -2)


class BlockMoments:
    """What a replay shows of some matrices. With a `reference`, it also shows their drift from the source."""

    def __init__(
        self,
        replay: Replay,
        reference: Replay | None,
        inputs: Collection[MatrixInput],
        outputs: Iterable[MatrixOutput],
        context: Context,
        device: torch.device,
    ) -> None:
        self._replay, self._ours = replay, _Replaying(replay, context, device)
        self._source = _Replaying(reference, context, device) if reference else None
        self._ends_block = reference is not None and reference.block > replay.block
        self.gradients = {each: GradientMoments(each.rows, each.run, device) for each in outputs}
        self._as_stored = {each: input_map(each.folding, each.order, each.number, context) for each in inputs}
        self._gradient_maps = {each: each.values.gradient_map(0, context) for each in self.gradients}
        self._gains = {each: self._gain(each.writer, context) if each.writer else None for each in inputs}
        self._inputs = {
            each: InputMoments(
                each.columns,
                device,
                # The drift of what leaves a block includes that of its last matrix's inputs.
                input_drift=each.columns if reference and not self._ends_block else 0,
                stream_drift=each.writer.rows if each.writer and self._gains[each] else 0,
            )
            for each in inputs
        }
        held_out = held_out_windows(self._ours.count)
        probed = probed_windows(self._ours.count) if self.gradients else ()
        in_source = self._source.states() if self._source else repeat(None)
        for number, (state, source) in enumerate(zip(self._ours.states(), in_source, strict=False)):
            self._add_inputs(state, source, number in held_out)
            if number in probed:
                self._add_gradients(state, number, number in held_out)

    def _gain(self, writer: MatrixOutput, context: Context) -> float | None:
        noise, found = self._ours.gradients({writer.module}, next(self._ours.states()), seed=0)
        if writer.module not in found:
            return None
        return stream_gain(writer.values.gradient_map(0, context)(found[writer.module]), noise)

    def _add_inputs(self, state: State, source: State | None, held_out: bool) -> None:
        modules, in_source = {each.module for each in self._inputs}, {}
        if self._ends_block:
            seen, state = self._ours.through(modules, state)
        else:
            seen = self._ours.inputs(modules, state)
            in_source = self._source.inputs(modules, source) if self._source and source else {}
        for each in (each for each in self._inputs if each.module in seen):
            read = self._as_stored[each](seen[each.module])
            drifts = [self._as_stored[each](in_source[each.module]) - read] if in_source else []
            if source and (gain := self._gains[each]):
                drifts.append((_stream(source) - _stream(state)) / gain)
            drift = torch.cat(drifts, dim=1) if drifts else None
            has_first = not each.is_routed or self._ours.runner.module(each.module).reads_first_token
            self._inputs[each].add(read, drift, held_out=held_out, is_whole=bool(has_first))

    def _add_gradients(self, state: State, seed: int, held_out: bool) -> None:
        _, found = self._ours.gradients({each.module for each in self.gradients}, state, seed)
        for each, moments in self.gradients.items():
            if each.module in found:
                moments.add(self._gradient_maps[each](found[each.module]), held_out=held_out)

    def factors(self, each: MatrixInput) -> tuple[Factor | None, Regression | None]:
        """It uses up that input's Hessian."""
        release_free_memory()
        network, moments = self._replay.network, self._inputs.pop(each)
        is_looked_up = self._replay.block == network.block_count and network.ties_head
        regression = regress(moments)
        return factorize(moments, also_looked_up=is_looked_up), regression
