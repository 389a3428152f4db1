"""GPT-2."""

from typing import Literal

from workers.architectures.base import Architecture, BlockCount, Count, Positive
from workers.architectures.specs import Fold, Role, TensorSpec, linear, norm
from workers.architectures.transforms import Transposed
from workers.containers.gguf.header import Metadata


class Gpt2(Architecture):
    gguf_name = "gpt2"
    gguf_keys = {
        "n_layer": "block_count",
        "n_positions": "context_length",
        "n_embd": "embedding_length",
        "n_inner": "feed_forward_length",
        "n_head": "attention.head_count",
        "layer_norm_epsilon": "attention.layer_norm_epsilon",
    }
    prefixes = ("transformer.",)
    blocks_module = "h"
    final_norm_module = "ln_f"
    buffers = r"\.attn\.(masked_)?bias$"

    tie_word_embeddings: bool = True
    n_embd: Count
    n_layer: BlockCount
    n_head: Count
    n_positions: Count = 1024
    n_inner: Count | None = None
    layer_norm_epsilon: Positive = 1e-5
    # llama.cpp computes these one way only.
    activation_function: Literal["gelu_new", "gelu_pytorch_tanh"] = "gelu_new"
    scale_attn_weights: Literal[True] = True
    scale_attn_by_inverse_layer_idx: Literal[False] = False

    @property
    def width(self) -> int:
        return self.n_embd

    @property
    def block_count(self) -> int:
        return self.n_layer

    @property
    def context_length(self) -> int:
        return self.n_positions

    @property
    def inner_width(self) -> int:
        return self.n_inner or 4 * self.n_embd

    @property
    def vllm_refusal(self) -> str:
        return "GPT-2 stores its matrices transposed, which vLLM's quantized layers cannot load"

    @property
    def unscaled_stems(self) -> tuple[str, ...]:
        return ("ffn_up", "ffn_down")

    def input_tensors(self) -> list[TensorSpec]:
        return [
            TensorSpec("wte.weight", "token_embd.weight", Role.EMBEDDING, (self.vocab_size, self.width)),
            TensorSpec("wpe.weight", "position_embd.weight", Role.POSITIONS, (self.n_positions, self.width)),
        ]

    def block_tensors(self, block: int) -> list[TensorSpec]:
        width, inner, flip = self.width, self.inner_width, Transposed()
        return [
            *norm("ln_1", "attn_norm", width, bias=True),
            *linear("attn.c_attn", "attn_qkv", (3 * width, width), bias=True, transform=flip),
            *linear("attn.c_proj", "attn_output", (width, width), bias=True, transform=flip),
            *norm("ln_2", "ffn_norm", width, bias=True),
            *linear("mlp.c_fc", "ffn_up", (inner, width), bias=True, transform=flip),
            *linear("mlp.c_proj", "ffn_down", (width, inner), bias=True, transform=flip),
        ]

    def final_norm_tensors(self) -> list[TensorSpec]:
        return norm("ln_f", "output_norm", self.width, bias=True)

    def folds(self, block: int) -> list[Fold]:
        return [Fold("ln_1", ("attn.c_attn",)), Fold("ln_2", ("mlp.c_fc",))]

    def gguf_settings(self) -> Metadata:
        return super().gguf_settings() | {"feed_forward_length": self.inner_width}
