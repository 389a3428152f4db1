"""Qwen3.5, dense and MoE: llama.cpp wants its value heads in another order. It may have an MTP layer."""

from collections.abc import Collection, Mapping
from typing import Any

from workers.containers.gguf.families.delta_net import DeltaNet
from workers.containers.gguf.families.qwen import SHARED_EXPERT_KEYS
from workers.containers.gguf.transforms import Chain, NegativeExp, PlusOne, Squeezed, Transform, ValueHeads

_AROUND_PREDICTION = {
    "fc.weight": "nextn.eh_proj.weight",
    "pre_fc_norm_embedding.weight": "nextn.enorm.weight",
    "pre_fc_norm_hidden.weight": "nextn.hnorm.weight",
    "norm.weight": "nextn.shared_head_norm.weight",
}
_PREDICTION_NORMS = ("nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm")


class Qwen35(DeltaNet):
    name = "qwen35"
    names = DeltaNet.names | _AROUND_PREDICTION

    @property
    def rope(self) -> Mapping[str, Any]:
        return {"mrope_section": (11, 11, 10), **self.config.rope_parameters}

    def transforms(self) -> dict[str, Transform]:
        size, keys = self.config.linear_value_head_dim, self.config.linear_num_key_heads

        def order(head_size: int, **where: int) -> ValueHeads:
            values_per_key = self.config.linear_num_value_heads // keys
            return ValueHeads(key_heads=keys, values_per_key=values_per_key, head_size=head_size, **where)

        after_keys = order(size, start=2 * keys * self.config.linear_key_head_dim)
        return {
            **super().transforms(),
            **dict.fromkeys(_PREDICTION_NORMS, PlusOne()),
            **dict.fromkeys(["ssm_beta", "ssm_alpha", "ssm_dt"], order(1)),
            "attn_qkv": after_keys,
            "attn_gate": order(size),
            "ssm_conv1d": Chain(first=Squeezed(axis=1), then=after_keys),
            "ssm_a": Chain(first=NegativeExp(), then=order(1)),
            "ssm_out": order(size, in_columns=True),
        }

    def prediction_name(self, name: str) -> str | None:
        return name.partition("mtp.")[2].removeprefix("layers.0.") or None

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
    keys = Qwen35.keys_without("intermediate_size") | SHARED_EXPERT_KEYS
