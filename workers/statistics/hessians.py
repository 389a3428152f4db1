"""Rebuilds a block's Hessians from its stored inputs, so that they never cross the network."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cluster.memory import release_free_memory
from cluster.outputs import Context
from quantfleet_kernels.feedback import Factor, InputMoments, factorize
from workers.data.windows import held_out_windows
from workers.model.runner import BlockRunner
from workers.statistics.replay import BlockInputs, MatrixInput, Replay, loop_of


def _inputs(
    replay: Replay, shard: BlockInputs, modules: set[str], runner: BlockRunner
) -> Iterator[dict[str, Tensor]]:
    """For each window. An expert that none of its tokens is routed to is left out."""
    if replay.mixture:
        for arguments in runner.load(shard.mixtures[loop := loop_of(replay.mixture)]):
            yield runner.inputs_of(modules, partial(runner.module(loop), *arguments))
    elif replay.block is not None:
        for state in runner.load(shard.blocks[replay.block]):
            yield runner.inputs_of(modules, partial(runner.step, replay.block, state))
    elif shard.head:
        yield from (dict.fromkeys(modules, window) for window in runner.load(shard.head))


class _Measuring:
    def __init__(self, wanted: MatrixInput, context: Context, device: torch.device) -> None:
        self.moments = InputMoments(wanted.columns, device)
        self._order = self._scales = None
        if wanted.order:
            self._order = torch.tensor(wanted.order.to_gguf(np.arange(wanted.columns)), device=device)
        if wanted.folding:
            self._scales = torch.tensor(wanted.folding.load(context), device=device)

    def add(self, inputs: Tensor, held_out: bool, is_whole: bool) -> None:
        inputs = inputs if self._scales is None else inputs / self._scales
        inputs = inputs if self._order is None else inputs[:, self._order]
        self.moments.add(inputs, held_out=held_out, is_whole=is_whole)


def factors(
    replay: Replay, inputs: Sequence[MatrixInput], context: Context, device: torch.device
) -> Iterator[tuple[MatrixInput, Factor | None]]:
    """One factor for each input, made only when it is asked for."""
    shards = [context.load(shard, BlockInputs) for shard in replay.shards]
    held_out = held_out_windows(sum(shard.windows for shard in shards))
    measuring = {each: _Measuring(each, context, device) for each in inputs}
    runner, modules = BlockRunner(replay.network, replay.weights, context, device), {i.module for i in inputs}
    for _ in runner.blocks([replay.block or 0]):
        windows = (seen for shard in shards for seen in _inputs(replay, shard, modules, runner))
        for number, seen in enumerate(windows):
            for each in (each for each in inputs if each.module in seen):
                measuring[each].add(seen[each.module], number in held_out, is_whole=not replay.mixture)
    is_looked_up = replay.block is None and replay.network.ties_head
    for each in inputs:
        release_free_memory()
        yield each, factorize(measuring.pop(each).moments, also_looked_up=is_looked_up)
