"""MiniMax M2."""

from workers.containers.gguf.families.base import EXPERTS, QUERY_KEY_VALUE
from workers.containers.gguf.families.experts import COUNT_KEYS, ROUTERS_BIAS, SIGMOID
from workers.containers.gguf.families.llama import Llama
from workers.containers.gguf.header import Metadata


class MiniMaxM2(Llama):
    name = "minimax-m2"
    keys = Llama.keys | COUNT_KEYS
    fixed = Llama.fixed | {"tie_word_embeddings": (False,)}
    names = {"mlp.e_score_correction_bias": ROUTERS_BIAS}
    pairs_rotary = False
    rotates_part = True

    def unscaled_stems(self) -> tuple[str, ...]:
        return (*QUERY_KEY_VALUE, *EXPERTS)

    def settings(self) -> Metadata:
        return super().settings() | SIGMOID | {"expert_feed_forward_length": self.config.intermediate_size}
