"""A mixture's experts as plain layers. transformers keeps them in 3-D parameters, which hooks cannot see."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

PROJECTIONS = {"gate_up_proj": ("gate_proj", "up_proj"), "up_proj": ("up_proj",), "down_proj": ("down_proj",)}


def is_mixture(module: nn.Module) -> bool:
    stacks = {name for name, parameter in module.named_parameters(recurse=False) if parameter.ndim == 3}
    return stacks in ({"gate_up_proj", "down_proj"}, {"up_proj", "down_proj"})


def holds_transposed(mixture: nn.Module) -> bool:
    """Only Llama 4's experts do not say, and they are [experts, inputs, outputs]."""
    return getattr(mixture, "is_transposed", True)


def holds_interleaved(mixture: nn.Module) -> bool:
    return not getattr(mixture, "is_concatenated", True)


def expert_shapes(mixture: nn.Module, parameter: str) -> dict[str, tuple[int, ...]]:
    """What one expert has of a stacked parameter, by names such as `up_proj.weight`. Empty for any other."""
    projections = PROJECTIONS.get(parameter.removesuffix("_bias"), ())
    _, *shape = mixture.get_parameter(parameter).shape if projections else (0, 0)
    rows, *columns = reversed(shape) if holds_transposed(mixture) else shape
    kind = "weight" if columns else "bias"
    return {f"{name}.{kind}": (rows // len(projections), *columns) for name in projections}


class ExpertLoop(nn.Module):
    """Runs the experts that are held and passes over the rest, so that a task can replay a few of them."""

    def __init__(self, mixture: Any) -> None:
        super().__init__()
        self._mixture = [mixture]  # In a list, or it would become a child of its own child.

    def _expert(self, expert: Any, tokens: Tensor) -> Tensor:
        (mixture,), up = self._mixture, expert.up_proj(tokens)
        if not hasattr(expert, "gate_proj"):
            return expert.down_proj(mixture.act_fn(up))
        gate = expert.gate_proj(tokens)
        if not hasattr(mixture, "_apply_gate"):
            return expert.down_proj(mixture.act_fn(gate) * up)
        both = torch.stack([gate, up], dim=-1 if holds_interleaved(mixture) else -2)
        return expert.down_proj(mixture._apply_gate(both.flatten(-2)))

    def forward(self, tokens: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """tokens: [tokens, width]. chosen, shares: [tokens, experts for each]."""
        (mixture,), total = self._mixture, torch.zeros_like(tokens)
        for number in chosen.unique().tolist():
            expert = getattr(mixture, str(number), None)
            if expert is None or expert.down_proj.weight.is_meta:
                continue
            routed, rank = (chosen == number).nonzero(as_tuple=True)
            result = self._expert(expert, tokens[routed])
            if getattr(mixture, "has_post_expert_norm", False):
                result = mixture._apply_post_expert_norm(result, chosen[routed, rank])
            total.index_add_(0, routed, result * shares[routed, rank, None].to(total))
        return total


def _run(mixture: Any, *arguments: Tensor, **named: Tensor) -> Tensor:
    tokens, *routing = *arguments, *named.values()
    if routing:
        return mixture.loop(tokens, *routing)
    # Llama 4 gives every expert every token, scaled by its share, which is mostly zero.
    (routed,) = tokens.any(dim=-1).nonzero(as_tuple=True)
    chosen = routed[:, None] // (len(tokens) // len(mixture.down_proj))
    result = mixture.loop(tokens[routed], chosen, torch.ones_like(chosen, dtype=tokens.dtype))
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
        expert.add_module(projection, nn.Linear(1, 1, bias=False, device="meta"))
    return expert.get_submodule(projection)
