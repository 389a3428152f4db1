"""Mixtral and Ministral 3. Mistral itself is Llama."""

from workers.containers.gguf.families.base import FEED_FORWARD
from workers.containers.gguf.families.experts import COUNT_KEYS
from workers.containers.gguf.families.llama import Llama
from workers.containers.gguf.header import Metadata


class Mixtral(Llama):
    keys = Llama.keys | COUNT_KEYS


class Ministral3(Llama):
    """Its queries grow with their position, as Llama 4's do."""

    name = "mistral3"

    def unscaled_stems(self) -> tuple[str, ...]:
        return FEED_FORWARD

    def settings(self) -> Metadata:
        return super().settings() | {
            "attention.temperature_scale": float(self.rope["llama_4_scaling_beta"]),
            "rope.scaling.original_context_length": self.rope["original_max_position_embeddings"],
        }
