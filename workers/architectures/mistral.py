"""Mistral, which GGUF files call llama."""

from workers.architectures.base import Count
from workers.architectures.llama import Llama


class Mistral(Llama):
    num_key_value_heads: Count = 8
    max_position_embeddings: Count = 131072
    sliding_window: Count | None = 4096

    @property
    def attention_span(self) -> int:
        return min(self.sliding_window or self.context_length, self.context_length)
