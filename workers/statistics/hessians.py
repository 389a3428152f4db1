"""Rebuilds a block's Hessians from its stored inputs, so that they never cross the network."""

from collections.abc import Iterable, Iterator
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
from quantfleet_kernels.drift import Regression, regress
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

    def windows(self, modules: set[str]) -> Iterator[tuple[State, dict[str, Tensor]]]:
        """Each as it enters the block, and what the modules read of it. An idle expert is left out."""
        replay, runner = self._replay, self.runner
        shards = (
            runner.start(s) if isinstance(s, np.ndarray) else runner.load(s.blocks[replay.first_block])
            for s in self._starts
        )
        for state in chain.from_iterable(shards):
            with self.holding():
                for block in range(replay.first_block, replay.block):
                    state = runner.step(block, state)
                if replay.block == replay.network.block_count:
                    seen = dict.fromkeys(modules, runner.head_inputs(state))
                else:
                    seen = runner.inputs_of(modules, partial(runner.step, replay.block, state))
            yield state, seen


class BlockMoments:
    """What a replay shows of some matrices. With a `reference`, it also shows their drift from the source."""

    def __init__(
        self,
        replay: Replay,
        reference: Replay | None,
        inputs: Iterable[MatrixInput],
        outputs: Iterable[MatrixOutput],
        context: Context,
        device: torch.device,
    ) -> None:
        self._replay = replay
        self._inputs = {
            each: InputMoments(each.columns, device, drift=each.columns + each.stream if reference else 0)
            for each in inputs
        }
        self.gradients = {each: GradientMoments(each.rows, each.run, device) for each in outputs}
        self._as_stored = {
            each: input_map(each.folding, each.order, each.number, context) for each in self._inputs
        }
        self._gradient_maps = {each: each.values.gradient_map(0, context) for each in self.gradients}
        ours, modules = _Replaying(replay, context, device), {each.module for each in self._inputs}
        source = _Replaying(reference, context, device).windows(modules) if reference else repeat(None)
        held_out = held_out_windows(ours.count)
        probed = probed_windows(ours.count) if self.gradients else ()
        for number, ((state, seen), in_source) in enumerate(zip(ours.windows(modules), source, strict=False)):
            for each in (each for each in self._inputs if each.module in seen):
                read = self._as_stored[each](seen[each.module])
                drift = self._drift(each, read, state, *in_source) if in_source else None
                self._inputs[each].add(read, drift, held_out=number in held_out, is_whole=not each.is_routed)
            if number in probed:
                with ours.holding():
                    self._add_gradients(ours.runner, state, number, number in held_out)

    def _drift(
        self, each: MatrixInput, read: Tensor, state: State, source: State, seen: dict[str, Tensor]
    ) -> Tensor:
        drift = self._as_stored[each](seen[each.module]) - read
        if not each.stream:
            return drift
        theirs, ours = (floats_in(one["result"])[0].flatten(0, -2) for one in (source, state))
        return torch.cat([drift, theirs - ours], dim=1)

    def _add_gradients(self, runner: BlockRunner, state: State, seed: int, held_out: bool) -> None:
        modules = {each.module for each in self.gradients}
        noise, found = runner.gradients_at(modules, self._replay.block, state, seed)
        for each, moments in self.gradients.items():
            if each.module in found:
                moments.add(self._gradient_maps[each](found[each.module]), noise, held_out=held_out)

    def factors(self, each: MatrixInput) -> tuple[Factor | None, Regression | None]:
        """It uses up that input's Hessian."""
        release_free_memory()
        network, moments = self._replay.network, self._inputs.pop(each)
        is_looked_up = self._replay.block == network.block_count and network.ties_head
        regression = regress(moments)
        return factorize(moments, also_looked_up=is_looked_up), regression
