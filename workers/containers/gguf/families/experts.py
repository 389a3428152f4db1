"""What mixtures of experts share."""

from typing import Any

from gguf import ExpertGatingFuncType

from workers.containers.gguf.header import Metadata

COUNT_KEYS = {"num_local_experts": "expert_count", "num_experts_per_tok": "expert_used_count"}
EXPERT_KEYS = {
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
SIGMOID: Metadata = {"expert_gating_func": int(ExpertGatingFuncType.SIGMOID)}
ROUTERS_BIAS = "exp_probs_b.bias"


def routed_settings(config: Any) -> Metadata:
    """DeepSeek's routing: sigmoid scores, a bias that only steers the choice, and groups of experts."""
    groups = {"expert_group_count": config.n_group, "expert_group_used_count": config.topk_group}
    return {
        **SIGMOID,
        "expert_count": config.n_routed_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_shared_count": config.n_shared_experts,
        "expert_weights_scale": float(config.routed_scaling_factor),
        "expert_weights_norm": bool(config.norm_topk_prob),
        **(groups if config.topk_group < config.n_group else {}),  # llama.cpp aborts if all are used.
    }
