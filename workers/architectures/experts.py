"""A mixture of experts in place of each block's feed-forward layer."""

from dataclasses import replace
from typing import ClassVar

from pydantic import AliasChoices, Field

from workers.architectures.base import Count
from workers.architectures.llama import Llama, gated_mlp
from workers.architectures.specs import Role, TensorSpec

MAX_EXPERTS = 1024
MIXTURE, ROUTER, EXPERTS = "mlp", "mlp.gate", "mlp.experts"


class Experts(Llama):
    expert_keys: ClassVar[dict[str, str]] = {
        "num_experts": "expert_count",
        "num_experts_per_tok": "expert_used_count",
        "moe_intermediate_size": "expert_feed_forward_length",
    }

    num_experts: int = Field(
        gt=0, le=MAX_EXPERTS, validation_alias=AliasChoices("num_experts", "num_local_experts")
    )
    num_experts_per_tok: Count
    moe_intermediate_size: Count

    def expert_tensors(self) -> list[TensorSpec]:
        router = TensorSpec(
            f"{ROUTER}.weight", "ffn_gate_inp.weight", Role.ROUTER, (self.num_experts, self.width)
        )
        return [router] + [
            replace(spec, expert=expert)
            for expert in range(self.num_experts)
            for spec in gated_mlp(f"{EXPERTS}.{expert}", "_exps", self.width, self.moe_intermediate_size)
        ]
