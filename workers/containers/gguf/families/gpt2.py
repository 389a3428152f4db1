"""GPT-2."""

from workers.containers.gguf.families.base import FEED_FORWARD, Family
from workers.containers.gguf.header import Metadata


class Gpt2(Family):
    name = "gpt2"
    keys = {
        "n_layer": "block_count",
        "n_positions": "context_length",
        "n_embd": "embedding_length",
        "n_inner": "feed_forward_length",
        "n_head": "attention.head_count",
        "layer_norm_epsilon": "attention.layer_norm_epsilon",
    }
    fixed = {
        "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
    }

    def unscaled_stems(self) -> tuple[str, ...]:
        return FEED_FORWARD

    def settings(self) -> Metadata:
        return super().settings() | {"feed_forward_length": self.config.n_inner or 4 * self.config.n_embd}
