"""Gemma 3: norms that add one, and sliding blocks between the full ones."""

import math

from workers.containers.gguf.families.base import FEED_FORWARD, period_of
from workers.containers.gguf.families.sliding import Sliding
from workers.containers.gguf.header import Metadata
from workers.containers.gguf.transforms import Chain, PlusOne, Times, Transform

_NORMS = ("attn_norm", "attn_k_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm", "output_norm")
_BLOCKS_OF_27B = 62


class Gemma3(Sliding):
    name = "gemma3"
    keys = Sliding.keys | {"final_logit_softcapping": "final_logit_softcapping"}
    fixed = {
        "hidden_activation": ("gelu_pytorch_tanh", "gelu_new"),
        "attention_bias": (False,),
        "attn_logit_softcapping": (None,),
    }

    def refusal(self) -> str | None:
        if not period_of(self.config.layer_types):
            return "full attention must come at a fixed interval"
        if self.rope["rope_type"] == "yarn" and "sliding_attention" in self.config.layer_types:
            return "it would apply YaRN to the sliding blocks too"
        return super().refusal()

    def unscaled_stems(self) -> tuple[str, ...]:
        return FEED_FORWARD

    def transforms(self) -> dict[str, Transform]:
        # GGUF has no key for the scale of attention, so the queries' norm makes up for what llama.cpp takes.
        config, assumed = self.config, self.head_size
        if config.num_hidden_layers == _BLOCKS_OF_27B:
            assumed = config.hidden_size // config.num_attention_heads
        mending = Times(factor=math.sqrt(assumed / config.query_pre_attn_scalar))
        return {**dict.fromkeys(_NORMS, PlusOne()), "attn_q_norm": Chain(first=PlusOne(), then=mending)}

    def settings(self) -> Metadata:
        return super().settings() | {
            "attention.sliding_window_pattern": period_of(self.config.layer_types) or 0
        }
