"""OLMo 2, whose norms follow attention and the feed-forward layer, and OLMo 3, which adds sliding windows."""

from collections.abc import Collection, Mapping
from typing import Any

from workers.containers.gguf.families.base import FEED_FORWARD
from workers.containers.gguf.families.llama import Llama
from workers.containers.gguf.header import Metadata


class Olmo2(Llama):
    name = "olmo2"
    pairs_rotary = False

    def unscaled_stems(self) -> tuple[str, ...]:
        return (*FEED_FORWARD, "attn_q", "attn_k", "attn_v")

    @classmethod
    def config_from_gguf(cls, settings: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
        config = super().config_from_gguf(settings, names)
        if window := settings.get("attention.sliding_window"):
            full = config["rope_parameters"]
            ropes = {"full_attention": full, "sliding_attention": _unscaled(full)}
            config |= {"model_type": "olmo3", "sliding_window": window, "rope_parameters": ropes}
        return config


def _unscaled(rope: Mapping[str, Any]) -> dict[str, Any]:
    return {"rope_type": "default", "rope_theta": rope["rope_theta"]}


class Olmo3(Olmo2):
    @property
    def rope(self) -> Mapping[str, Any]:
        return self.config.rope_parameters["full_attention"]

    def refusal(self) -> str | None:
        kinds, sliding = self.config.layer_types, self.config.rope_parameters["sliding_attention"]
        if any((kind == "full_attention") != (block % 4 == 3) for block, kind in enumerate(kinds)):
            return "exactly every fourth block must have full attention"
        if not _unscaled(self.rope).items() <= sliding.items():
            return "sliding blocks must have the full blocks' rope, unscaled"
        return super().refusal()

    def ignored_window(self) -> None:
        return None

    def settings(self) -> Metadata:
        return super().settings() | {"attention.sliding_window": self.config.sliding_window}
