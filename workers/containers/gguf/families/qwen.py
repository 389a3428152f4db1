"""Qwen2, Qwen3 and Qwen3-MoE."""

from collections.abc import Collection, Mapping
from typing import Any

from workers.containers.gguf.families.base import FEED_FORWARD
from workers.containers.gguf.families.experts import EXPERT_KEYS
from workers.containers.gguf.families.llama import Llama

SHARED_EXPERT_KEYS = EXPERT_KEYS | {"shared_expert_intermediate_size": "expert_shared_feed_forward_length"}


class Qwen3(Llama):
    name = "qwen3"
    pairs_rotary = False


class Qwen2(Qwen3):
    name = "qwen2"

    def unscaled_stems(self) -> tuple[str, ...]:
        return FEED_FORWARD


class Qwen3Moe(Qwen3):
    name = "qwen3moe"
    keys = Llama.keys | EXPERT_KEYS
    fixed = Llama.fixed | {
        "norm_topk_prob": (True,),
        "decoder_sparse_step": (1,),
        "mlp_only_layers": ([], None),
    }

    @classmethod
    def config_from_gguf(cls, settings: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
        return super().config_from_gguf(settings, names) | {"norm_topk_prob": True}
