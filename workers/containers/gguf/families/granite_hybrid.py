"""Granite 4: Mamba-2 with some attention, and a shared MLP with or without experts beside it."""

from functools import cached_property

from workers.containers.gguf.families.granite import Granite, GraniteMoe
from workers.containers.gguf.families.mamba2 import MAMBA2_FIXED, Mamba2
from workers.containers.gguf.header import Metadata
from workers.containers.gguf.transforms import Share, Transform


class GraniteHybrid(GraniteMoe):
    # llama.cpp would normalize each group by itself, and transformers normalizes them as one.
    fixed = GraniteMoe.fixed | MAMBA2_FIXED | {"mamba_expand": (2,), "mamba_n_groups": (1,)}

    @cached_property
    def name(self) -> str:  # type: ignore[override]
        if "linear_attention" in self.config.layer_types:
            return "granitehybrid"
        return GraniteMoe.name if self._shared else Granite.name  # The hybrid aborts without a Mamba block.

    @property
    def _shared(self) -> str:
        """Without experts, the shared MLP is llama.cpp's plain one."""
        return "_shexp" if self.config.num_local_experts else ""

    @property
    def _mamba(self) -> Mamba2:
        c = self.config
        return Mamba2(c.mamba_n_heads, c.mamba_d_head, c.mamba_n_groups, c.mamba_d_state, c.mamba_d_conv)

    @cached_property
    def names(self) -> dict[str, str]:  # type: ignore[override]
        own = {
            "mamba.dt_bias": "ssm_dt.bias",
            "shared_mlp.output_linear.weight": f"ffn_down{self._shared}.weight",
        }
        return GraniteMoe.names | own

    def transforms(self) -> dict[str, Transform]:
        return super().transforms() | self._mamba.transforms()

    def shares(self) -> dict[str, dict[str, Share]]:
        width = self.config.shared_intermediate_size
        gate, up = (Share(period=2 * width, spans=((start, start + width),)) for start in (0, width))
        return {"shared_mlp.input_linear": {f"ffn_gate{self._shared}": gate, f"ffn_up{self._shared}": up}}

    def settings(self) -> Metadata:
        config = self.config
        width = "expert_shared_feed_forward_length" if self._shared else "feed_forward_length"
        return {
            **super().settings() | self._mamba.settings(),
            width: config.shared_intermediate_size,
            "expert_used_count": config.num_experts_per_tok if self._shared else 0,
            "attention.head_count_kv": self.key_heads_by_block(),
            "rope.scaling.finetuned": config.position_embedding_type
            == "rope",  # llama.cpp's switch for rope.
        }
