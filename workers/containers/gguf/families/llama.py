"""Llama 1 to 3 and Mistral, and the base of the many families that share their layers."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from workers.containers.gguf.families.base import FEED_FORWARD, Family, by_block
from workers.containers.gguf.header import Metadata, Typed
from workers.containers.gguf.rope import (
    ROPE_DIVISORS,
    rope_divisors,
    rope_from_gguf,
    rope_refusal,
    rope_settings,
    yarn_differences,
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
    # YaRN's settings that llama.cpp ignores and the family is published with. They get a warning.
    published_yarn: ClassVar[tuple[str, ...]] = ()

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
        if self.rope["rope_type"] == "llama3" and not self.pairs_rotary:  # Those families load no divisors.
            return "it has no llama3 rope scaling here"
        odd = (said for key, said in yarn_differences(self.rope).items() if key not in self.published_yarn)
        return rope_refusal(self.rope) or next(odd, None) or super().refusal()

    def warnings(self) -> list[str]:
        config = self.config
        found = [f"llama.cpp differs a little: {said}." for said in yarn_differences(self.rope).values()]
        slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
        span = (
            getattr(config, "sliding_window", None) if slides and "sliding_window" not in self.keys else None
        )
        if span and span < config.max_position_embeddings:
            found.append(
                f"llama.cpp ignores the sliding window, so it differs from the source after {span:,} tokens."
            )
        return found

    def key_heads_by_block(self) -> Typed:
        """In a hybrid, none means that a block has no attention."""
        heads = self.config.num_key_value_heads
        return by_block([heads * (kind == "full_attention") for kind in self.config.layer_types])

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
