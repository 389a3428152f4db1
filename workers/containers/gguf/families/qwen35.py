"""Qwen3.5, dense and MoE: Gated DeltaNet with some full attention, and perhaps an MTP layer."""

from collections.abc import Collection, Mapping
from typing import Any

from workers.containers.gguf.families.llama import Llama
from workers.containers.gguf.families.qwen import EXPERT_KEYS
from workers.containers.gguf.header import Metadata
from workers.containers.gguf.transforms import Chain, NegativeExp, PlusOne, Squeezed, Transform, ValueHeads

_AROUND_PREDICTION = {
    "fc.weight": "nextn.eh_proj.weight",
    "pre_fc_norm_embedding.weight": "nextn.enorm.weight",
    "pre_fc_norm_hidden.weight": "nextn.hnorm.weight",
    "norm.weight": "nextn.shared_head_norm.weight",
}
_NORMS = ("attn_norm", "attn_q_norm", "attn_k_norm", "post_attention_norm", "output_norm")
_PREDICTION_NORMS = ("nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm")


def _layer_types(interval: int, blocks: int) -> list[str]:
    return ["linear_attention" if (block + 1) % interval else "full_attention" for block in range(blocks)]


class Qwen35(Llama):
    name = "qwen35"
    keys = Llama.keys | {
        "linear_conv_kernel_dim": "ssm.conv_kernel",
        "linear_key_head_dim": "ssm.state_size",
        "linear_num_key_heads": "ssm.group_count",
        "linear_num_value_heads": "ssm.time_step_rank",
    }
    names = {"linear_attn.dt_bias": "ssm_dt.bias", **_AROUND_PREDICTION}
    pairs_rotary = False
    rotates_part = True

    @property
    def rope(self) -> Mapping[str, Any]:
        return {"mrope_section": (11, 11, 10), **self.config.rope_parameters}

    @property
    def _interval(self) -> int:
        return [*self.config.layer_types, "full_attention"].index("full_attention") + 1

    def refusal(self) -> str | None:
        if self.config.layer_types != _layer_types(self._interval, self.config.num_hidden_layers):
            return "full attention must come at a fixed interval"
        if self.config.linear_key_head_dim != self.config.linear_value_head_dim:
            return "linear attention's key and value heads must be of one size"
        return super().refusal()

    def unscaled_stems(self) -> tuple[str, ...]:
        return ("nextn.eh_proj",)

    def transforms(self) -> dict[str, Transform]:
        size, keys = self.config.linear_value_head_dim, self.config.linear_num_key_heads

        def order(head_size: int, **where: int) -> ValueHeads:
            values_per_key = self.config.linear_num_value_heads // keys
            return ValueHeads(key_heads=keys, values_per_key=values_per_key, head_size=head_size, **where)

        after_keys = order(size, start=2 * keys * self.config.linear_key_head_dim)
        return {
            **dict.fromkeys(_NORMS + _PREDICTION_NORMS, PlusOne()),
            **dict.fromkeys(["ssm_beta", "ssm_alpha", "ssm_dt"], order(1)),
            "attn_qkv": after_keys,
            "attn_gate": order(size),
            "ssm_conv1d": Chain(first=Squeezed(axis=1), then=after_keys),
            "ssm_a": Chain(first=NegativeExp(), then=order(1)),
            "ssm_out": order(size, in_columns=True),
            "ffn_gate_inp_shexp": Squeezed(axis=0),
        }

    def prediction_name(self, name: str) -> str | None:
        return name.partition("mtp.")[2].removeprefix("layers.0.") or None

    def settings(self) -> Metadata:
        inner = self.config.linear_num_value_heads * self.config.linear_value_head_dim
        return super().settings() | {"full_attention_interval": self._interval, "ssm.inner_size": inner}

    @classmethod
    def config_from_gguf(cls, settings: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
        blocks = settings["block_count"] - settings.get("nextn_predict_layers", 0)
        return super().config_from_gguf(settings, names) | {
            "num_hidden_layers": blocks,
            "full_attention_interval": settings.get("full_attention_interval", 4),
            "linear_value_head_dim": settings["ssm.state_size"],
        }


class Qwen35Moe(Qwen35):
    name = "qwen35moe"
    keys = (
        {field: key for field, key in Qwen35.keys.items() if field != "intermediate_size"}
        | EXPERT_KEYS
        | {"shared_expert_intermediate_size": "expert_shared_feed_forward_length"}
    )
