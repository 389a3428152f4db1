"""A mixture's experts as plain layers. transformers keeps them in 3-D parameters, which hooks cannot see."""

import re
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from workers.model.library import Destination, Tf32Linear
from workers.model.network import Unstreamable
from workers.model.stacks import FUSED_IN_VLLM, cut_apart, expert_name, is_stack, unstack
from workers.tensors import TensorEntry

_KNOWN_OPERATIONS = {"MergeModulelist", "Concatenate", "Transpose", "Interleave"}


def is_mixture(module: nn.Module) -> bool:
    stacks = {name for name, parameter in module.named_parameters(recurse=False) if parameter.ndim == 3}
    return stacks in ({"gate_up_proj", "down_proj"}, {"up_proj", "down_proj"})


def holds_transposed(mixture: nn.Module) -> bool:
    """Whether stacks are [experts, inputs, outputs]. Only Llama 4 lacks the attribute, and its stacks are."""
    return getattr(mixture, "is_transposed", True)


def holds_interleaved(mixture: nn.Module) -> bool:
    """gpt-oss alternates gate and up rows. They stay one matrix, as vLLM wants them."""
    return not getattr(mixture, "is_concatenated", True)


def expert_shapes(mixture: nn.Module, parameter: str) -> dict[str, tuple[int, ...]]:
    """What one expert has of a stacked parameter, by names such as `up_proj.weight`. Empty for any other."""
    if (stack := parameter.removesuffix("_bias")) not in ("gate_up_proj", "up_proj", "down_proj"):
        return {}
    projections = (
        ("gate_proj", "up_proj") if stack == "gate_up_proj" and not holds_interleaved(mixture) else (stack,)
    )
    _, *shape = mixture.get_parameter(parameter).shape
    rows, *columns = reversed(shape) if holds_transposed(mixture) else shape
    kind = "weight" if columns else "bias"
    return {f"{name}.{kind}": (rows // len(projections), *columns) for name in projections}


def saved_experts(mixture: nn.Module, entry: TensorEntry, to: Destination) -> dict[str, TensorEntry]:
    """The experts' tensors that a saved one holds, by names such as `3.up_proj.weight`."""
    last, is_apart = to.name.rpartition(".")[2], "MergeModulelist" in to.operations
    if not to.operations.keys() <= _KNOWN_OPERATIONS or not (is_apart or is_stack(entry)):
        raise Unstreamable(f"{entry.name} holds experts in a form that is not supported.")
    parts = list(expert_shapes(mixture, last))
    parts = [parts[to.sources.index(str(to.pattern))]] if "Concatenate" in to.operations else parts
    is_transposed = holds_transposed(mixture) and not last.endswith("bias")
    if turn := to.operations.get("Transpose"):  # Some turn only what does not fit as it is.
        is_transposed ^= not turn.check_dims or entry.shape != mixture.get_parameter(last).shape
    layout = {"is_transposed": is_transposed, "is_interleaved": "Interleave" in to.operations}
    if is_apart:
        own = re.findall(r"\.(\d+)\.", entry.name)[-1]
        return {f"{own}.{parts[0]}": cut_apart(entry, [entry.name], **layout)[0]}
    experts: dict[str, TensorEntry] = {}
    written = [FUSED_IN_VLLM[part] for part in parts] if holds_interleaved(mixture) else parts
    for number, run in enumerate(unstack(entry)):
        pieces = cut_apart(run, [expert_name(entry.name, number, part) for part in written], **layout)
        experts |= {f"{number}.{part}": piece for part, piece in zip(parts, pieces, strict=True)}
    return experts


class ExpertLoop(nn.Module):
    """Runs the experts that are held and passes over the rest, so that a task can replay a few of them."""

    def __init__(self, mixture: Any) -> None:
        super().__init__()
        self._mixture = [mixture]  # In a list, or it would become a child of its own child.

    def _activated(self, expert: Any, tokens: Tensor) -> Tensor:
        (mixture,) = self._mixture
        if hasattr(expert, "gate_up_proj"):
            return mixture._apply_gate(expert.gate_up_proj(tokens))
        if not hasattr(expert, "gate_proj"):
            return mixture.act_fn(expert.up_proj(tokens))
        gate, up = expert.gate_proj(tokens), expert.up_proj(tokens)
        if hasattr(mixture, "_apply_gate"):
            return mixture._apply_gate(torch.cat([gate, up], dim=-1))
        return mixture.act_fn(gate) * up

    def forward(
        self, tokens: Tensor, chosen: Tensor, shares: Tensor, of_first: Tensor | None = None
    ) -> Tensor:
        """tokens: [tokens, width]. chosen, shares: [tokens, experts for each].

        of_first: the experts of the window's first token, if that is not the first of tokens.
        """
        (mixture,), total = self._mixture, torch.zeros_like(tokens)
        ranked, choices = chosen.flatten().sort(stable=True)
        numbers = torch.arange(len(mixture.down_proj) + 1, dtype=ranked.dtype, device=ranked.device)
        token_of, share_of = choices // chosen.shape[1], shares.flatten()[choices, None].to(total)
        wanted = torch.searchsorted(ranked, numbers), (chosen[:1] if of_first is None else of_first).flatten()
        known = torch.cat(wanted).tolist()  # The only wait for the device.
        bounds, firsts = known[: len(numbers)], known[len(numbers) :]
        for number, (start, stop) in enumerate(pairwise(bounds)):
            expert = getattr(mixture, str(number), None) if stop > start else None
            if expert is None or expert.down_proj.weight.is_meta:
                continue
            for layer in expert.children():
                layer.reads_first_token = number in firsts
            routed = token_of[start:stop]
            result = expert.down_proj(self._activated(expert, tokens[routed]))
            if getattr(mixture, "has_post_expert_norm", False):
                result = mixture._apply_post_expert_norm(result, ranked[start:stop])
            total.index_add_(0, routed, result * share_of[start:stop])
        return total


def _run(mixture: Any, *arguments: Tensor, **named: Tensor) -> Tensor:
    tokens, *routing = *arguments, *named.values()
    if routing:
        return mixture.loop(tokens, *routing)
    # Llama 4 gives every expert every token, scaled by its share, which is mostly zero.
    (routed,) = tokens.any(dim=-1).nonzero(as_tuple=True)
    chosen = routed[:, None] // (window := len(tokens) // len(mixture.down_proj))
    shares = torch.ones_like(chosen, dtype=tokens.dtype)
    result = mixture.loop(tokens[routed], chosen, shares, chosen[routed % window == 0])
    return torch.zeros_like(tokens).index_copy(0, routed, result)


def take_experts_apart(model: nn.Module) -> dict[str, Any]:
    """Make each mixture run layers of its own, which `expert_layer` adds. Returns the mixtures by name."""
    mixtures = {name: module for name, module in model.named_modules() if is_mixture(module)}
    for mixture in mixtures.values():
        mixture.loop, mixture.forward = ExpertLoop(mixture), partial(_run, mixture)
    return mixtures


def expert_layer(mixture: nn.Module, number: str, projection: str) -> nn.Module:
    """Made on first use: a large model has tens of thousands, and a task needs few."""
    if not hasattr(mixture, number):
        mixture.add_module(number, nn.Module())
    expert = mixture.get_submodule(number)
    if not hasattr(expert, projection):
        expert.add_module(projection, Tf32Linear(1, 1, bias=False, device="meta"))
    return expert.get_submodule(projection)
