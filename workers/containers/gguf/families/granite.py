"""Granite: Llama with four multipliers."""

from workers.containers.gguf.families.base import FEED_FORWARD
from workers.containers.gguf.families.llama import Llama
from workers.containers.gguf.header import Metadata

_MULTIPLIERS = {
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "attention_multiplier": "attention.scale",
    "logits_scaling": "logit_scale",
}


class Granite(Llama):
    name = "granite"
    keys = Llama.keys | _MULTIPLIERS

    def unscaled_stems(self) -> tuple[str, ...]:
        return FEED_FORWARD

    def settings(self) -> Metadata:
        # A config may say 12 for 12.0, and llama.cpp refuses an integer.
        return super().settings() | {
            key: float(getattr(self.config, field)) for field, key in _MULTIPLIERS.items()
        }
