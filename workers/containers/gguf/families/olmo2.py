"""OLMo 2, whose norms follow attention and the feed-forward layer, and OLMo 3, which adds sliding windows."""

from collections.abc import Collection, Mapping
from typing import Any

from workers.containers.gguf.families.base import FEED_FORWARD, QUERY_KEY_VALUE, period_of
from workers.containers.gguf.families.llama import Llama
from workers.containers.gguf.families.sliding import Sliding


class Olmo2(Llama):
    name = "olmo2"
    pairs_rotary = False

    def unscaled_stems(self) -> tuple[str, ...]:
        return (*FEED_FORWARD, *QUERY_KEY_VALUE)

    @classmethod
    def config_from_gguf(cls, settings: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
        config = super().config_from_gguf(settings, names)
        if window := settings.get("attention.sliding_window"):
            full = config["rope_parameters"]
            plain = {"rope_type": "default", "rope_theta": full["rope_theta"]}
            ropes = {"full_attention": full, "sliding_attention": plain}
            config |= {"model_type": "olmo3", "sliding_window": window, "rope_parameters": ropes}
        return config


class Olmo3(Olmo2, Sliding):
    def refusal(self) -> str | None:
        if period_of(self.config.layer_types) != 4:
            return "exactly every fourth block must have full attention"
        if self.sliding_rope["rope_theta"] != self.rope["rope_theta"]:
            return "sliding blocks must have the full blocks' rope, unscaled"
        return super().refusal()
