"""Nemotron-H and Nemotron 3. Each block is one mixer: Mamba-2, attention without rope, an MLP or experts."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from workers.containers.gguf.families.base import by_block
from workers.containers.gguf.families.experts import ROUTERS_BIAS, routed_settings
from workers.containers.gguf.families.llama import Llama
from workers.containers.gguf.families.mamba2 import MAMBA2_FIXED, Mamba2
from workers.containers.gguf.header import Metadata
from workers.containers.gguf.transforms import Transform


class NemotronH(Llama):
    keys = Llama.keys_without("rms_norm_eps") | {"layer_norm_epsilon": "attention.layer_norm_rms_epsilon"}
    fixed = MAMBA2_FIXED | {"mlp_hidden_act": ("relu2",), "mamba_hidden_act": ("silu",), "use_bias": (False,)}
    names = {
        "mixer.dt_bias": "ssm_dt.bias",
        "mixer.gate.e_score_correction_bias": ROUTERS_BIAS,
    }
    prefix = "backbone"
    pairs_rotary = False

    @cached_property
    def name(self) -> str:  # type: ignore[override]
        return "nemotron_h_moe" if "moe" in self.config.layer_types else "nemotron_h"

    @property
    def rope(self) -> Mapping[str, Any]:
        return {"rope_type": "default", "rope_theta": 10000}

    @property
    def _mamba(self) -> Mamba2:
        c = self.config
        return Mamba2(c.mamba_num_heads, c.mamba_head_dim, c.n_groups, c.ssm_state_size, c.conv_kernel)

    def refusal(self) -> str | None:
        if "moe" in self.config.layer_types and ("mlp" in self.config.layer_types or self.config.mlp_bias):
            return "a model with experts can have no plain MLP, and no mlp_bias"
        return super().refusal()

    def transforms(self) -> dict[str, Transform]:
        return self._mamba.transforms()

    def settings(self) -> Metadata:
        config, kinds = self.config, self.config.layer_types
        widths = {"mlp": config.intermediate_size, "moe": config.moe_intermediate_size}
        settings = super().settings() | self._mamba.settings()
        settings["attention.layer_norm_epsilon"] = config.layer_norm_epsilon  # Newer builds demand this one.
        # These two tell llama.cpp what each block is.
        settings["feed_forward_length"] = by_block([widths.get(kind, 0) for kind in kinds])
        settings["attention.head_count_kv"] = self.key_heads_by_block()
        if "moe" in kinds:
            settings |= routed_settings(config) | {
                "expert_shared_feed_forward_length": config.moe_shared_expert_intermediate_size,
                "moe_latent_size": config.moe_latent_size or 0,
            }
        return settings
