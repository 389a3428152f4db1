"""Rebuilds a block's Hessians from its stored inputs, so that they never cross the network."""

from collections.abc import Iterator, Sequence

import torch

from cluster.memory import release_free_memory
from cluster.outputs import Context
from quantfleet_kernels.feedback import Factor, InputMoments, factorize
from workers.forward import BlockRunner
from workers.stages.collect import BlockInputs
from workers.stages.passes import load_states
from workers.stages.quantize import BlockActivity
from workers.weights import WeightReader

_HELD_OUT_EVERY = 8


def _windows(
    activity: BlockActivity, context: Context, device: torch.device
) -> Iterator[tuple[torch.Tensor, bool]]:
    """Each window's hidden states, and whether it is held out of the Hessian."""
    shards = [context.load(shard, BlockInputs) for shard in activity.shards]
    total, number = sum(shard.windows for shard in shards), 0
    period = min(_HELD_OUT_EVERY, max(total, 2))
    for shard in shards:
        for window in load_states(shard.of(activity.block), context, device):
            number += 1
            yield window, number % period == 0


def _measure(
    activity: BlockActivity, inputs: Sequence[str], context: Context, device: torch.device
) -> dict[str, InputMoments]:
    architecture, block = activity.architecture, activity.block
    specs = [architecture.head] if block is None else architecture.tensors_of_block(block)
    moments = {spec.name: InputMoments(spec.shape[-1], device) for spec in specs if spec.name in inputs}
    if block is None:
        for window, held_out in _windows(activity, context, device):
            moments[architecture.head.name].add(window, held_out=held_out)
        return moments
    runner = BlockRunner(architecture, WeightReader(activity.weights, context), device)
    for _ in runner.blocks(range(block, block + 1)):
        for window, held_out in _windows(activity, context, device):
            for name, seen in runner.inputs_of(block, window, inputs).items():
                moments[name].add(seen, held_out=held_out)
    return moments


def factors(
    activity: BlockActivity, inputs: Sequence[str], context: Context, device: torch.device
) -> Iterator[tuple[str, Factor | None]]:
    """One factor for each named input, made only when it is asked for."""
    moments = _measure(activity, inputs, context, device)
    is_tied_head = activity.block is None and activity.architecture.tie_word_embeddings
    for name in list(moments):
        release_free_memory()
        yield name, factorize(moments.pop(name), also_looked_up=is_tied_head)
