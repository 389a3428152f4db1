"""Llama 1 to 3 and Mistral, and the base of the many families that share their layers."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from workers.containers.gguf.families.base import FEED_FORWARD, Family
from workers.containers.gguf.header import Metadata
from workers.containers.gguf.rope import (
    ROPE_DIVISORS,
    rope_divisors,
    rope_from_gguf,
    rope_refusal,
    rope_settings,
)
from workers.containers.gguf.transforms import RotaryPairs, Transform


class Llama(Family):
    name = "llama"
    keys = {
        "num_hidden_layers": "block_count",
        "max_position_embeddings": "context_length",
        "hidden_size": "embedding_length",
        "vocab_size": "vocab_size",
        "intermediate_size": "feed_forward_length",
        "num_attention_heads": "attention.head_count",
        "num_key_value_heads": "attention.head_count_kv",
        "head_dim": "attention.key_length",
        "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    }
    fixed: ClassVar[dict[str, tuple[Any, ...]]] = {"hidden_act": ("silu",)}
    pairs_rotary: ClassVar[bool] = True
    rotates_part: ClassVar[bool] = False  # Of each head.

    @property
    def head_size(self) -> int:
        config = self.config
        return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads

    @property
    def rope(self) -> Mapping[str, Any]:
        return self.config.rope_parameters

    def refusal(self) -> str | None:
        if self.rope.get("partial_rotary_factor", 1) != 1 and not self.rotates_part:
            return "partial_rotary_factor must be 1"
        if self.computed_tensors() and not self.pairs_rotary:  # Those families load no divisors.
            return "it has no llama3 rope scaling here"
        return rope_refusal(self.rope) or super().refusal()

    def ignored_window(self) -> int | None:
        slides = "sliding_attention" in (getattr(self.config, "layer_types", None) or ["sliding_attention"])
        return getattr(self.config, "sliding_window", None) if slides else None

    def unscaled_stems(self) -> tuple[str, ...]:
        # llama.cpp applies a feed-forward scale after the bias, which all but erases the bias.
        return FEED_FORWARD if getattr(self.config, "mlp_bias", False) else ()

    def transforms(self) -> dict[str, Transform]:
        return dict.fromkeys(
            ["attn_q", "attn_k"] if self.pairs_rotary else [], RotaryPairs(head_size=self.head_size)
        )

    def computed_tensors(self) -> dict[str, tuple[float, ...]]:
        divisors = rope_divisors(self.rope, self.head_size)
        return {ROPE_DIVISORS: divisors} if divisors else {}

    def settings(self) -> Metadata:
        sizes: Metadata = {"attention.key_length": self.head_size, "attention.value_length": self.head_size}
        rope = rope_settings(self.rope, self.head_size, self.config.max_position_embeddings)
        return super().settings() | sizes | rope

    @classmethod
    def config_from_gguf(cls, settings: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
        head_size = settings["embedding_length"] // settings["attention.head_count"]
        head_size = settings.get("attention.key_length", head_size)
        return super().config_from_gguf(settings, names) | {
            "head_dim": head_size,
            "num_key_value_heads": settings.get("attention.head_count_kv", settings["attention.head_count"]),
            "attention_bias": "blk.0.attn_output.bias" in names,
            "mlp_bias": "blk.0.ffn_up.bias" in names,
            "rope_parameters": rope_from_gguf(settings, head_size),
        }
