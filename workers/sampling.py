"""Lets the source model write text. The only code that holds a whole model."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from cluster.errors import InputError
from workers.architectures.base import Architecture
from workers.forward import empty_model, set_weights
from workers.weights import WeightReader

_TOP_TOKENS = 64  # Beyond these, small models drift into noise.


def _move_inputs(device: torch.device, _: torch.nn.Module, *inputs: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), inputs)


def load_whole_model(
    architecture: Architecture, weights: WeightReader, devices: Sequence[torch.device]
) -> Any:
    """Blocks are dealt out to the devices in order. All else is on the first."""
    model = empty_model(architecture)
    dtype = torch.float32 if devices[0].type == "cpu" else torch.bfloat16  # bfloat16 is slow on CPUs.
    homes = [
        devices[block * len(devices) // architecture.block_count] for block in range(architecture.block_count)
    ]
    for spec in architecture.tensors():
        device = devices[0] if spec.block is None else homes[spec.block]
        tensor = torch.from_numpy(weights.whole(spec)).to(device, dtype)
        if spec == architecture.head:
            set_weights(model, {"lm_head.weight": tensor})
        if spec.name != "lm_head.weight":
            set_weights(model.base_model, {spec.name: tensor})
    if len(devices) > 1:
        modules = [*model.base_model.get_submodule(architecture.blocks_module)]
        modules.append(model.base_model.get_submodule(architecture.final_norm_module))
        for module, device in zip(modules, [*homes, devices[0]], strict=True):
            module.register_forward_pre_hook(functools.partial(_move_inputs, device), with_kwargs=True)
    return model


def continue_prompts(model: Any, prompts: Sequence[Sequence[int]], width: int, seed: int) -> np.ndarray:
    """Return [prompts, width] tokens.

    All rows advance together, and a row whose prompt is not used up takes its next token from it, so
    nothing is padded. An end-of-text token does not stop a row: the model goes on to a new text.
    """
    tokens = np.zeros((len(prompts), width), np.int64)
    lengths = np.array([len(prompt) for prompt in prompts])
    for row, prompt in zip(tokens, prompts, strict=True):
        row[: len(prompt)] = prompt
    draws = torch.from_numpy(np.random.default_rng(seed).random(tokens.shape, np.float32))
    cache, fed = None, 0
    for position in range(lengths.min(), width):
        step = torch.from_numpy(tokens[:, fed:position]).to(model.lm_head.weight.device)
        output = model(step, past_key_values=cache, use_cache=True, logits_to_keep=1)
        cache, fed = output.past_key_values, position
        logits, candidates = (part.cpu() for part in output.logits[:, -1].float().topk(_TOP_TOKENS))
        if not logits.isfinite().all():
            raise InputError("The source model gives logits that are not finite. Its weights are damaged.")
        rank = (logits.softmax(-1).cumsum(-1)[:, :-1] < draws[:, position, None]).sum(-1, keepdim=True)
        free = lengths <= position
        tokens[free, position] = candidates.gather(1, rank)[:, 0].numpy()[free]
    return tokens
