"""Rebuilds a block's Hessians from its stored inputs, so that they never cross the network."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from cluster.memory import release_free_memory
from cluster.outputs import Context
from quantfleet_kernels.feedback import Factor, InputMoments, factorize
from workers.data.windows import held_out_windows
from workers.forward import BlockRunner
from workers.stages.collect import BlockInputs
from workers.stages.passes import load_states
from workers.stages.quantize import BlockActivity, MatrixInput
from workers.weights import WeightReader


def _windows(
    activity: BlockActivity, context: Context, device: torch.device
) -> Iterator[tuple[torch.Tensor, bool]]:
    """Each window's hidden states, and whether it is held out of the Hessian."""
    shards = [context.load(shard, BlockInputs) for shard in activity.shards]
    held_out = held_out_windows(sum(shard.windows for shard in shards))
    blobs = (shard.of(activity.block, mixture=activity.is_experts) for shard in shards)
    for number, window in enumerate(
        window for blob in blobs for window in load_states(blob, context, device)
    ):
        yield window, number in held_out


class _Measuring:
    """One input's moments, in the order and at the scale of the columns being encoded."""

    def __init__(self, wanted: MatrixInput, columns: int, context: Context, device: torch.device) -> None:
        self.moments = InputMoments(columns, device)
        self._order = self._scales = None
        if wanted.shuffle:
            self._order = torch.tensor(wanted.shuffle.to_gguf(np.arange(columns)), device=device)
        if wanted.folding:
            self._scales = torch.tensor(wanted.folding.load(context), device=device)

    def add(self, inputs: torch.Tensor, held_out: bool, is_whole: bool) -> None:
        inputs = inputs if self._scales is None else inputs / self._scales
        inputs = inputs if self._order is None else inputs[:, self._order]
        self.moments.add(inputs, held_out=held_out, is_whole=is_whole)


def _measure(
    activity: BlockActivity, inputs: Sequence[MatrixInput], context: Context, device: torch.device
) -> dict[MatrixInput, InputMoments]:
    architecture, block = activity.architecture, activity.block
    specs = [architecture.head] if block is None else architecture.tensors_of_block(block)
    columns = {spec.name: spec.shape[-1] for spec in specs}
    measuring = {each: _Measuring(each, columns[each.name], context, device) for each in inputs}
    names = {each.name for each in inputs}
    runner = BlockRunner(architecture, WeightReader(activity.weights, context), device)
    with runner.holding([spec for spec in specs if spec.name in activity.weights.tensors]):
        for window, held_out in _windows(activity, context, device):
            seen = {architecture.head.name: window}
            if block is not None:
                seen = runner.inputs_of(block, window, names, from_mixture=activity.is_experts)
            for each in inputs:
                if each.name in seen:
                    measuring[each].add(seen[each.name], held_out, not activity.is_experts)
    return {each: measured.moments for each, measured in measuring.items()}


def factors(
    activity: BlockActivity, inputs: Sequence[MatrixInput], context: Context, device: torch.device
) -> Iterator[tuple[MatrixInput, Factor | None]]:
    """One factor for each input, made only when it is asked for."""
    moments = _measure(activity, inputs, context, device)
    is_tied_head = activity.block is None and activity.architecture.tie_word_embeddings
    for each in inputs:
        release_free_memory()
        yield each, factorize(moments.pop(each), also_looked_up=is_tied_head)
