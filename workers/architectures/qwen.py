"""Qwen2, Qwen3 and Qwen3-MoE."""

from collections.abc import Collection, Mapping
from typing import Any, Literal

from pydantic import Field

from workers.architectures.base import Count
from workers.architectures.experts import Experts
from workers.architectures.llama import Llama
from workers.architectures.specs import TensorSpec


class _Qwen(Llama):
    pairs_rotary = False

    max_position_embeddings: Count = 32768
    use_sliding_window: Literal[False] = False


class Qwen2(_Qwen):
    gguf_name = "qwen2"
    always_biases_qkv = True

    # transformers reads a head_dim of None as given.
    head_dim: Count | None = Field(default=None, exclude_if=lambda size: size is None)

    @property
    def unscaled_stems(self) -> tuple[str, ...]:
        return ("ffn_gate", "ffn_up", "ffn_down")


class Qwen3(_Qwen):
    gguf_name = "qwen3"
    norms_heads = True

    head_dim: Count = 128


class Qwen3Moe(_Qwen, Experts):
    gguf_name = "qwen3moe"
    gguf_keys = Llama.gguf_keys | Experts.expert_keys
    norms_heads = True

    intermediate_size: Count = 6144
    head_dim: Count | None = Field(default=None, exclude_if=lambda size: size is None)
    norm_topk_prob: bool = False
    decoder_sparse_step: Literal[1] = 1
    mlp_only_layers: tuple[()] | None = None

    @property
    def gguf_refusal(self) -> str | None:
        return super().gguf_refusal if self.norm_topk_prob else "norm_topk_prob must be true"

    def mlp_tensors(self) -> list[TensorSpec]:
        return self.expert_tensors()

    @classmethod
    def config_from_gguf(cls, settings: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
        return super().config_from_gguf(settings, names) | {"norm_topk_prob": True}
