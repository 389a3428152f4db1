"""Llama 1 to 3, and the many models that share their layers."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Literal

from pydantic import model_validator

from workers.architectures.base import Architecture, BlockCount, Count, Positive
from workers.architectures.rope import ROPE_DIVISORS, Rope, gather_rope, rope_from_gguf
from workers.architectures.specs import Fold, Role, TensorSpec, linear, norm
from workers.architectures.transforms import RotaryPairs, Transform
from workers.containers.gguf.header import Metadata


def gated_mlp(module: str, suffix: str, width: int, inner: int, *, bias: bool = False) -> list[TensorSpec]:
    return [
        *linear(f"{module}.gate_proj", f"ffn_gate{suffix}", (inner, width), bias=bias, fused=module),
        *linear(f"{module}.up_proj", f"ffn_up{suffix}", (inner, width), bias=bias, fused=module),
        *linear(f"{module}.down_proj", f"ffn_down{suffix}", (width, inner), bias=bias),
    ]


class Llama(Architecture):
    gguf_name = "llama"
    gguf_keys = {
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
    prefixes: ClassVar[tuple[str, ...]] = ("model.",)
    blocks_module = "layers"
    final_norm_module = "norm"
    rotary_module = "rotary_emb"
    buffers = r"rotary_emb\.inv_freq$"
    # What tells the members of this family apart.
    pairs_rotary: ClassVar[bool] = True
    norms_heads: ClassVar[bool] = False
    gates_attention: ClassVar[bool] = False
    always_biases_qkv: ClassVar[bool] = False
    norm_transform: ClassVar[Transform | None] = None
    second_norm: ClassVar[str] = "ffn_norm"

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
    rope_divisors: tuple[float, ...] | None = None  # A GGUF states Llama 3's scaling only as these.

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
    def gguf_refusal(self) -> str | None:
        is_partial = self.rope_parameters.partial_rotary_factor != 1
        return "partial_rotary_factor must be 1" if is_partial else None

    @property
    def unscaled_stems(self) -> tuple[str, ...]:
        # llama.cpp applies a feed-forward scale after the bias, which all but erases the bias.
        return ("ffn_gate", "ffn_up", "ffn_down") if self.mlp_bias else ()

    def input_tensors(self) -> list[TensorSpec]:
        shape = (self.vocab_size, self.width)
        return [TensorSpec("embed_tokens.weight", "token_embd.weight", Role.EMBEDDING, shape)]

    def norm(self, name: str, gguf: str, width: int | None = None) -> list[TensorSpec]:
        return norm(name, gguf, width or self.width, transform=self.norm_transform)

    def attention_tensors(self, block: int) -> list[TensorSpec]:
        width, size, bias = self.width, self.head_size, self.attention_bias or self.always_biases_qkv
        queries, keys = self.num_attention_heads * size, self.key_heads * size
        with_gates = queries * (1 + self.gates_attention)
        pairs = RotaryPairs(head_size=size) if self.pairs_rotary else None
        head_norms = [*self.norm("self_attn.q_norm", "attn_q_norm", size)]
        head_norms += self.norm("self_attn.k_norm", "attn_k_norm", size)
        return [
            *linear(
                "self_attn.q_proj", "attn_q", (with_gates, width), bias=bias, fused="qkv", transform=pairs
            ),
            *linear("self_attn.k_proj", "attn_k", (keys, width), bias=bias, fused="qkv", transform=pairs),
            *linear("self_attn.v_proj", "attn_v", (keys, width), bias=bias, fused="qkv"),
            *linear("self_attn.o_proj", "attn_output", (width, queries), bias=self.attention_bias),
            *(head_norms if self.norms_heads else []),
        ]

    def mlp_tensors(self) -> list[TensorSpec]:
        return gated_mlp("mlp", "", self.width, self.intermediate_size, bias=self.mlp_bias)

    def block_tensors(self, block: int) -> list[TensorSpec]:
        return [
            *self.norm("input_layernorm", "attn_norm"),
            *self.attention_tensors(block),
            *self.norm("post_attention_layernorm", self.second_norm),
            *self.mlp_tensors(),
        ]

    def final_norm_tensors(self) -> list[TensorSpec]:
        return self.norm("norm", "output_norm")

    def folds(self, block: int) -> list[Fold]:
        attention, mlp = self.attention_tensors(block), self.mlp_tensors()
        folds = [
            Fold("input_layernorm", tuple(spec.module for spec in attention if spec.fused)),
            Fold(
                "post_attention_layernorm", tuple(s.module for s in mlp if s.fused or s.role == Role.ROUTER)
            ),
        ]
        if any(spec.module == "self_attn.v_proj" for spec in attention):
            folds.append(
                Fold("self_attn.v_proj", ("self_attn.o_proj",), self.head_size, self.queries_per_key)
            )
        gated = dict.fromkeys(spec.fused for spec in mlp if spec.fused)
        return folds + [Fold(f"{module}.up_proj", (f"{module}.down_proj",)) for module in gated]

    def gguf_settings(self) -> Metadata:
        return super().gguf_settings() | {
            "attention.head_count_kv": self.key_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            **self.rope_parameters.gguf_settings(self.head_size),
        }

    @classmethod
    def config_from_gguf(cls, settings: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
        head_size = settings["embedding_length"] // settings["attention.head_count"]
        head_size = settings.get("attention.key_length", head_size)
        return super().config_from_gguf(settings, names) | {
            "head_dim": head_size,
            "attention_bias": "blk.0.attn_output.bias" in names,
            "mlp_bias": "blk.0.ffn_up.bias" in names,
            "rope_parameters": rope_from_gguf(settings, head_size),
        }

    def computed_tensors(self) -> dict[str, tuple[float, ...]]:
        divisors = self.rope_divisors or self.rope_parameters.divisors(self.head_size)
        return {ROPE_DIVISORS: divisors} if divisors else {}
