"""Lets the source model write text. The only code that holds a whole model."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from cluster.errors import InputError
from workers.model.library import generate, needs_full_precision
from workers.model.network import Network
from workers.model.skeleton import Skeleton
from workers.weights import WeightReader

_TOP_TOKENS = 64  # Beyond these, small models drift into noise.


def _move(device: torch.device, _: torch.nn.Module, *values: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), values)


def _sample(
    model: Any, prompts: Sequence[Sequence[int]], width: int, seed: int, device: torch.device
) -> np.ndarray:
    """All rows advance together, and a row whose prompt is not used up takes its next token from it.

    So nothing is padded. An end-of-text token does not stop a row: the model goes on to a new text.
    """
    tokens = np.zeros((len(prompts), width), np.int64)
    lengths = np.array([len(prompt) for prompt in prompts])
    for row, prompt in zip(tokens, prompts, strict=True):
        row[: len(prompt)] = prompt
    draws = torch.from_numpy(np.random.default_rng(seed).random(tokens.shape, np.float32))

    def choose(so_far: Tensor, scores: Tensor) -> Tensor:
        position = so_far.shape[1]
        logits, candidates = (part.cpu() for part in scores.topk(_TOP_TOKENS))
        if not logits.isfinite().all():
            raise InputError("The source model gives logits that are not finite. Its weights are damaged.")
        rank = (logits.softmax(-1).cumsum(-1)[:, :-1] < draws[:, position, None]).sum(-1, keepdim=True)
        free = lengths <= position
        tokens[free, position] = candidates.gather(1, rank)[:, 0].numpy()[free]
        return torch.zeros_like(scores).scatter_(1, torch.tensor(tokens[:, position, None], device=device), 1)

    generate(model, torch.tensor(tokens[:, : lengths.min()], device=device), width, choose)
    return tokens


def continue_prompts(
    network: Network,
    weights: WeightReader,
    devices: Sequence[torch.device],
    prompts: Sequence[Sequence[int]],
    width: int,
    seed: int,
) -> np.ndarray:
    """Return [prompts, width] tokens. Blocks are dealt out to the devices; all else is on the first."""
    first, skeleton = devices[0], Skeleton(network.config, network.rope_divisors, devices[0])
    dtype = torch.float32 if first.type == "cpu" else torch.bfloat16  # bfloat16 is slow on CPUs.
    homes = {n: devices[n * len(devices) // network.block_count] for n in range(network.block_count)}
    for number, block in enumerate(skeleton.module(network.blocks) if devices[1:] else ()):
        block._apply(lambda tensor, home=homes[number]: tensor if tensor.is_meta else tensor.to(home))
        block.register_forward_pre_hook(partial(_move, homes[number]), with_kwargs=True)
        block.register_forward_hook(lambda module, _, result: _move(first, module, result)[0])
    held, exact = {}, needs_full_precision(skeleton.model, skeleton.saved)
    for name, weight in weights.tensors.items():
        home = first if weight.block is None else homes[weight.block]
        held[name] = weights.whole(name, home).to(torch.float32 if name in exact else dtype)
    with skeleton.holding(held):
        return _sample(skeleton.model, prompts, width, seed, first)
