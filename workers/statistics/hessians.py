"""Rebuilds a block's Hessians from its stored inputs, so that they never cross the network."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from cluster.memory import release_free_memory
from cluster.outputs import Context
from quantfleet_kernels.feedback import Factor, InputMoments, factorize
from workers.data.windows import held_out_windows
from workers.model.runner import Runner
from workers.model.states import unpack_tensors
from workers.statistics.replay import BlockInputs, MatrixInput, Replay, loop_of
from workers.weights import WeightReader


def _windows(
    replay: Replay, shards: list[BlockInputs], context: Context, device: torch.device
) -> Iterator[Any]:
    for shard in shards:
        blob = shard.head if replay.block is None else shard.blocks[replay.block]
        blob = shard.mixtures[loop_of(replay.mixture)] if replay.mixture else blob
        assert blob is not None
        yield from unpack_tensors(context.blobs.get(blob), device)


def _inputs_by_window(
    replay: Replay, modules: set[str], windows: Iterator[Any], context: Context, device: torch.device
) -> Iterator[dict[str, torch.Tensor]]:
    """An expert that no token of a window is routed to is left out."""
    if replay.block is None:
        yield from (dict.fromkeys(modules, window) for window in windows)
        return
    runner = Runner(replay.network, WeightReader(replay.weights, context), device)
    for block in runner.blocks([replay.block]):
        for window in windows:
            run = (
                partial(runner.module(loop_of(replay.mixture)), *window)
                if replay.mixture
                else partial(runner.step, block, window)
            )
            yield runner.inputs_of(modules, run)


class _Measuring:
    def __init__(self, wanted: MatrixInput, context: Context, device: torch.device) -> None:
        self.moments = InputMoments(wanted.columns, device)
        self._order = self._scales = None
        if wanted.order:
            self._order = torch.tensor(wanted.order.to_gguf(np.arange(wanted.columns)), device=device)
        if wanted.folding:
            self._scales = torch.tensor(wanted.folding.load(context), device=device)

    def add(self, inputs: torch.Tensor, held_out: bool, is_whole: bool) -> None:
        inputs = inputs if self._scales is None else inputs / self._scales
        inputs = inputs if self._order is None else inputs[:, self._order]
        self.moments.add(inputs, held_out=held_out, is_whole=is_whole)


def _measure(
    replay: Replay, inputs: Sequence[MatrixInput], context: Context, device: torch.device
) -> dict[MatrixInput, InputMoments]:
    shards = [context.load(shard, BlockInputs) for shard in replay.shards]
    held_out = held_out_windows(sum(shard.windows for shard in shards))
    measuring = {each: _Measuring(each, context, device) for each in inputs}
    windows, modules = _windows(replay, shards, context, device), {each.module for each in inputs}
    for number, seen in enumerate(_inputs_by_window(replay, modules, windows, context, device)):
        for each in inputs:
            if each.module in seen:
                measuring[each].add(seen[each.module], number in held_out, is_whole=not replay.mixture)
    return {each: measured.moments for each, measured in measuring.items()}


def factors(
    replay: Replay, inputs: Sequence[MatrixInput], context: Context, device: torch.device
) -> Iterator[tuple[MatrixInput, Factor | None]]:
    """One factor for each input, made only when it is asked for."""
    moments = _measure(replay, inputs, context, device)
    for each in inputs:
        release_free_memory()
        yield (
            each,
            factorize(moments.pop(each), also_looked_up=replay.block is None and replay.network.ties_head),
        )
