"""Granite, dense and MoE: Llama with four multipliers."""

from workers.containers.gguf.families.base import EXPERTS, FEED_FORWARD
from workers.containers.gguf.families.experts import COUNT_KEYS
from workers.containers.gguf.families.llama import Llama


class Granite(Llama):
    name = "granite"
    keys = Llama.keys | {
        "embedding_multiplier": "embedding_scale",
        "residual_multiplier": "residual_scale",
        "attention_multiplier": "attention.scale",
        "logits_scaling": "logit_scale",
    }

    def unscaled_stems(self) -> tuple[str, ...]:
        return (*FEED_FORWARD, *EXPERTS)


class GraniteMoe(Granite):
    name = "granitemoe"
    keys = Granite.keys | COUNT_KEYS
    names = {"block_sparse_moe.router.weight": "ffn_gate_inp.weight"}
