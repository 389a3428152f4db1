"""Llama 1 to 3, and the many models that share their layers."""

from typing import Any, Literal

from pydantic import model_validator

from workers.architectures.base import (
    Architecture,
    BlockCount,
    Count,
    Positive,
    Role,
    TensorSpec,
    linear,
    norm,
)
from workers.architectures.rope import Rope, gather_rope
from workers.architectures.transforms import RotaryPairs
from workers.containers.gguf_header import Metadata


class Llama(Architecture):
    gguf_name = "llama"
    prefix = "model."
    blocks_module = "layers"
    final_norm_module = "norm"
    rotary_module = "rotary_emb"
    buffers = r"rotary_emb\.inv_freq$"

    tie_word_embeddings: bool = False
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: BlockCount
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: Literal["silu"] = "silu"
    max_position_embeddings: Count = 2048
    rms_norm_eps: Positive = 1e-6
    rope_parameters: Rope
    attention_bias: bool = False
    mlp_bias: bool = False

    @model_validator(mode="before")
    @classmethod
    def _gather_rope(cls, config: dict[str, Any]) -> dict[str, Any]:
        return {**config, "rope_parameters": gather_rope(config)}

    @property
    def width(self) -> int:
        return self.hidden_size

    @property
    def block_count(self) -> int:
        return self.num_hidden_layers

    @property
    def context_length(self) -> int:
        return self.max_position_embeddings

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def key_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def queries_per_key(self) -> int:
        return self.num_attention_heads // self.key_heads

    @property
    def unscaled_stems(self) -> tuple[str, ...]:
        # llama.cpp applies a feed-forward scale after the bias, which all but erases the bias.
        return ("ffn_gate", "ffn_up", "ffn_down") if self.mlp_bias else ()

    def input_tensors(self) -> list[TensorSpec]:
        shape = (self.vocab_size, self.width)
        return [TensorSpec("embed_tokens.weight", "token_embd.weight", Role.EMBEDDING, shape)]

    def block_tensors(self, block: int) -> list[TensorSpec]:
        width, inner, bias = self.width, self.intermediate_size, self.attention_bias
        queries, keys = self.num_attention_heads * self.head_size, self.key_heads * self.head_size
        pairs = RotaryPairs(head_size=self.head_size)
        return [
            *norm("input_layernorm", "attn_norm", width),
            *linear("self_attn.q_proj", "attn_q", (queries, width), bias=bias, fused="qkv", transform=pairs),
            *linear("self_attn.k_proj", "attn_k", (keys, width), bias=bias, fused="qkv", transform=pairs),
            *linear("self_attn.v_proj", "attn_v", (keys, width), bias=bias, fused="qkv"),
            *linear("self_attn.o_proj", "attn_output", (width, queries), bias=bias),
            *norm("post_attention_layernorm", "ffn_norm", width),
            *linear("mlp.gate_proj", "ffn_gate", (inner, width), bias=self.mlp_bias, fused="gate_up"),
            *linear("mlp.up_proj", "ffn_up", (inner, width), bias=self.mlp_bias, fused="gate_up"),
            *linear("mlp.down_proj", "ffn_down", (width, inner), bias=self.mlp_bias),
        ]

    def final_norm_tensors(self) -> list[TensorSpec]:
        return norm("norm", "output_norm", self.width)

    def gguf_settings(self) -> Metadata:
        return {
            "vocab_size": self.vocab_size,
            "feed_forward_length": self.intermediate_size,
            "attention.head_count": self.num_attention_heads,
            "attention.head_count_kv": self.key_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": self.rms_norm_eps,
            **self.rope_parameters.gguf_settings(self.head_size),
        }

    def computed_tensors(self) -> dict[str, tuple[float, ...]]:
        return self.rope_parameters.computed_tensors(self.head_size)
