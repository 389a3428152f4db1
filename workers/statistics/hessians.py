"""Rebuilds a block's Hessians from its stored inputs, so that they never cross the network."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from cluster.blobs import Blob
from cluster.memory import release_free_memory
from cluster.outputs import Context
from quantfleet_kernels.feedback import Factor, InputMoments, factorize
from workers.data.windows import held_out_windows, unpack_array
from workers.model.runner import BlockRunner
from workers.statistics.replay import BlockInputs, MatrixInput, Replay


def _inputs(
    replay: Replay, modules: set[str], runner: BlockRunner, context: Context
) -> Iterator[tuple[dict[str, Tensor], bool]]:
    """For each window: what the modules read, and whether it is held out. An idle expert is left out."""
    starts = [
        unpack_array(context.blobs.get(shard))
        if isinstance(shard, Blob)
        else context.load(shard, BlockInputs)
        for shard in replay.shards
    ]
    held_out = held_out_windows(sum(len(s) if isinstance(s, np.ndarray) else s.windows for s in starts))
    shards = (
        runner.start(s) if isinstance(s, np.ndarray) else runner.load(s.blocks[replay.first_block])
        for s in starts
    )
    with runner.holding(range(replay.first_block, replay.block + 1)):
        for number, state in enumerate(chain.from_iterable(shards)):
            for block in range(replay.first_block, replay.block):
                state = runner.step(block, state)
            if replay.block == replay.network.block_count:
                seen = dict.fromkeys(modules, runner.head_inputs(state))
            else:
                seen = runner.inputs_of(modules, partial(runner.step, replay.block, state))
            yield seen, number in held_out


class _Measuring:
    def __init__(self, wanted: MatrixInput, context: Context, device: torch.device) -> None:
        self.moments = InputMoments(wanted.columns, device)
        self._order = self._scales = None
        if wanted.order:
            self._order = torch.tensor(wanted.order.to_gguf(np.arange(wanted.columns)), device=device)
        if wanted.folding:
            self._scales = torch.tensor(wanted.folding.load(wanted.number, context), device=device)

    def add(self, inputs: Tensor, held_out: bool, is_whole: bool) -> None:
        inputs = inputs if self._scales is None else inputs / self._scales
        inputs = inputs if self._order is None else inputs[:, self._order]
        self.moments.add(inputs, held_out=held_out, is_whole=is_whole)


def factors(
    replay: Replay, inputs: Sequence[MatrixInput], context: Context, device: torch.device
) -> Iterator[tuple[MatrixInput, Factor | None]]:
    """One factor for each input, made only when it is asked for."""
    measuring = {each: _Measuring(each, context, device) for each in inputs}
    runner, modules = BlockRunner(replay.network, replay.weights, context, device), {i.module for i in inputs}
    for seen, is_held_out in _inputs(replay, modules, runner, context):
        for each in (each for each in inputs if each.module in seen):
            measuring[each].add(seen[each.module], is_held_out, is_whole=not each.is_routed)
    is_looked_up = replay.block == replay.network.block_count and replay.network.ties_head
    for each in inputs:
        release_free_memory()
        yield each, factorize(measuring.pop(each).moments, also_looked_up=is_looked_up)
