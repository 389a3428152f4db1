"""Qwen3.5, dense and MoE: Gated DeltaNet with some full attention, and perhaps an MTP layer."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from workers.architectures.base import MAX_BLOCKS, BlockCount, Count, place
from workers.architectures.experts import Experts
from workers.architectures.llama import Llama, gated_mlp
from workers.architectures.rope import gather_rope
from workers.architectures.specs import Part, Role, TensorSpec, linear, norm
from workers.architectures.transforms import Chain, NegativeExp, PlusOne, Squeezed, ValueHeads
from workers.containers.gguf.header import Metadata

_FULL, _LINEAR = "full_attention", "linear_attention"
_ROPE_DEFAULTS = {"partial_rotary_factor": 0.25, "mrope_section": (11, 11, 10)}


def _every(interval: int, blocks: int) -> tuple[str, ...]:
    return tuple(_LINEAR if (block + 1) % interval else _FULL for block in range(blocks))


class Qwen35(Llama):
    gguf_name = "qwen35"
    gguf_keys = Llama.gguf_keys | {
        "linear_conv_kernel_dim": "ssm.conv_kernel",
        "linear_key_head_dim": "ssm.state_size",
        "linear_num_key_heads": "ssm.group_count",
        "linear_num_value_heads": "ssm.time_step_rank",
        "full_attention_interval": "full_attention_interval",
    }
    prefixes = ("model.language_model.", "model.")
    pairs_rotary = False
    norms_heads = True
    gates_attention = True
    norm_transform = PlusOne()
    second_norm = "post_attention_norm"

    max_position_embeddings: Count = 32768
    head_dim: Count = 256
    linear_conv_kernel_dim: Count = 4
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    full_attention_interval: BlockCount = 4
    layer_types: tuple[Literal["full_attention", "linear_attention"], ...] | None = Field(
        default=None, max_length=MAX_BLOCKS
    )
    has_mtp: bool = Field(default=False, exclude=True)  # From the tensors. No forward pass depends on it.

    @model_validator(mode="before")
    @classmethod
    def _gather_rope(cls, config: dict[str, Any]) -> dict[str, Any]:
        rope = gather_rope(config)
        return {**config, "rope_parameters": _ROPE_DEFAULTS | rope if isinstance(rope, dict) else rope}

    @model_validator(mode="after")
    def _adds_up(self) -> Self:
        if len(self.kinds) != self.block_count or self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("layer_types must name each layer, and key heads must divide value heads")
        return self

    @property
    def kinds(self) -> tuple[str, ...]:
        return self.layer_types or _every(self.full_attention_interval, self.block_count)

    @property
    def _interval(self) -> int:
        return (*self.kinds, _FULL).index(_FULL) + 1

    @property
    def gguf_refusal(self) -> str | None:
        if self.kinds != _every(self._interval, self.block_count):
            return "full attention must come at a fixed interval"
        is_square = self.linear_key_head_dim == self.linear_value_head_dim
        return None if is_square else "linear attention's key and value heads must be of one size"

    @property
    def unscaled_stems(self) -> tuple[str, ...]:
        return ("nextn.eh_proj",)

    def attention_tensors(self, block: int) -> list[TensorSpec]:
        if block >= self.block_count or self.kinds[block] == _FULL:
            return super().attention_tensors(block)
        width, size, heads = self.width, self.linear_value_head_dim, self.linear_num_value_heads
        keys, values = self.linear_num_key_heads * self.linear_key_head_dim, heads * size
        mixed = 2 * keys + values

        def order(head_size: int, **where: int) -> ValueHeads:
            count = self.linear_num_key_heads
            return ValueHeads(key_heads=count, values_per_key=heads // count, head_size=head_size, **where)

        after_keys = order(size, start=2 * keys)
        convolution = (mixed, self.linear_conv_kernel_dim), Chain(first=Squeezed(axis=1), then=after_keys)
        specs = [
            *linear("in_proj_qkv", "attn_qkv", (mixed, width), fused="in", transform=after_keys),
            *linear("in_proj_z", "attn_gate", (values, width), fused="in", transform=order(size)),
            *linear("in_proj_b", "ssm_beta", (heads, width), fused="in", transform=order(1)),
            *linear("in_proj_a", "ssm_alpha", (heads, width), fused="in", transform=order(1)),
            TensorSpec("conv1d.weight", "ssm_conv1d.weight", Role.VECTOR, *convolution),
            TensorSpec("dt_bias", "ssm_dt.bias", Role.VECTOR, (heads,), order(1)),
            TensorSpec("A_log", "ssm_a", Role.VECTOR, (heads,), Chain(first=NegativeExp(), then=order(1))),
            *norm("norm", "ssm_norm", size),
            *linear("out_proj", "ssm_out", (width, values), transform=order(size, in_columns=True)),
        ]
        return [replace(spec, name=f"linear_attn.{spec.name}", part=Part.LINEAR_ATTENTION) for spec in specs]

    def prediction_tensors(self) -> list[TensorSpec]:
        if not self.has_mtp:
            return []
        around = [
            *linear("fc", "nextn.eh_proj", (self.width, 2 * self.width)),
            *self.norm("pre_fc_norm_embedding", "nextn.enorm"),
            *self.norm("pre_fc_norm_hidden", "nextn.hnorm"),
            *self.norm("norm", "nextn.shared_head_norm"),
        ]
        block = self.block_count
        specs = place(self.block_tensors(block), "mtp.layers.0", block) + place(around, "mtp", block)
        return [replace(spec, part=Part.PREDICTION) for spec in specs]

    def gguf_settings(self) -> Metadata:
        return super().gguf_settings() | {
            "block_count": self.block_count + self.has_mtp,
            "ssm.inner_size": self.linear_num_value_heads * self.linear_value_head_dim,
            "full_attention_interval": self._interval,
            **({"nextn_predict_layers": 1} if self.has_mtp else {}),
        }

    @classmethod
    def config_from_gguf(cls, settings: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
        predicting = settings.get("nextn_predict_layers", 0)
        return super().config_from_gguf(settings, names) | {
            "num_hidden_layers": settings["block_count"] - predicting,
            "linear_value_head_dim": settings["ssm.state_size"],
            "has_mtp": any(".nextn." in name for name in names),
        }


class Qwen35Moe(Qwen35, Experts):
    gguf_name = "qwen35moe"
    gguf_keys = (
        {field: key for field, key in Qwen35.gguf_keys.items() if field != "intermediate_size"}
        | Experts.expert_keys
        | {"shared_expert_intermediate_size": "expert_shared_feed_forward_length"}
    )

    intermediate_size: Count = Field(default=1, exclude=True)  # It has no dense layer.
    shared_expert_intermediate_size: Count

    def mlp_tensors(self) -> list[TensorSpec]:
        gate = "mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp.weight"
        return [
            *gated_mlp("mlp.shared_expert", "_shexp", self.width, self.shared_expert_intermediate_size),
            TensorSpec(*gate, Role.ROUTER, (self.width,), Squeezed(axis=0)),
            *self.expert_tensors(),
        ]
