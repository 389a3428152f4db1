"""A mixture's experts as plain layers. transformers keeps them in 3-D parameters, which hooks cannot see."""

import torch
from torch import Tensor, nn


class _Expert(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(width, inner, bias=False, device="meta")
        self.up_proj = nn.Linear(width, inner, bias=False, device="meta")
        self.down_proj = nn.Linear(inner, width, bias=False, device="meta")

    def forward(self, tokens: Tensor) -> Tensor:
        return self.down_proj(nn.functional.silu(self.gate_proj(tokens)) * self.up_proj(tokens))


class ExpertLoop(nn.ModuleList):
    """Experts whose weights are not held are passed over, so that a task can replay a few of them."""

    def __init__(self, count: int, width: int, inner: int) -> None:
        super().__init__(_Expert(width, inner) for _ in range(count))

    def forward(self, tokens: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """tokens: [tokens, width]. chosen, shares: [tokens, experts for each]."""
        total = torch.zeros_like(tokens)
        for number in chosen.unique().tolist():
            expert = self[number]
            if not expert.get_parameter("down_proj.weight").is_meta:
                routed, rank = (chosen == number).nonzero(as_tuple=True)
                total.index_add_(0, routed, expert(tokens[routed]) * shares[routed, rank, None].to(total))
        return total
