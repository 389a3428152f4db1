"""Qwen3-Next: Qwen3.5's forerunner, with fused projections and its value heads in their own order."""

from workers.containers.gguf.families.base import EXPERTS, QUERY_KEY_VALUE
from workers.containers.gguf.families.delta_net import DeltaNet
from workers.containers.gguf.families.qwen import SHARED_EXPERT_KEYS, Qwen3Moe
from workers.containers.gguf.transforms import Share


class Qwen3Next(DeltaNet):
    name = "qwen3next"
    keys = DeltaNet.keys | SHARED_EXPERT_KEYS
    fixed = Qwen3Moe.fixed

    def unscaled_stems(self) -> tuple[str, ...]:
        return (*EXPERTS, *QUERY_KEY_VALUE, "attn_qkv", "attn_gate", "ssm_out")

    def shares(self) -> dict[str, dict[str, Share]]:
        """Each key head has its query, its key, its values and their gates in turn."""
        config, size = self.config, self.config.linear_key_head_dim
        values = size * config.linear_num_value_heads // config.linear_num_key_heads
        gates, end = 2 * size + values, 2 * (size + values)
        return {
            "linear_attn.in_proj_qkvz": {
                "attn_qkv": Share(period=end, spans=((0, size), (size, 2 * size), (2 * size, gates))),
                "attn_gate": Share(period=end, spans=((gates, end),)),
            }
        }
