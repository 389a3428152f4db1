"""What Qwen3-Next and Qwen3.5 share: Gated DeltaNet with some full attention, and norms that add one."""

from workers.containers.gguf.families.base import period_of
from workers.containers.gguf.families.llama import Llama
from workers.containers.gguf.header import Metadata
from workers.containers.gguf.transforms import NegativeExp, PlusOne, Squeezed, Transform

_NORMS = ("attn_norm", "attn_q_norm", "attn_k_norm", "post_attention_norm", "output_norm")


class DeltaNet(Llama):
    keys = Llama.keys | {
        "linear_conv_kernel_dim": "ssm.conv_kernel",
        "linear_key_head_dim": "ssm.state_size",
        "linear_num_key_heads": "ssm.group_count",
        "linear_num_value_heads": "ssm.time_step_rank",
    }
    names = {"linear_attn.dt_bias": "ssm_dt.bias"}
    pairs_rotary = False
    rotates_part = True

    def refusal(self) -> str | None:
        if not period_of(self.config.layer_types):
            return "full attention must come at a fixed interval"
        if self.config.linear_key_head_dim != self.config.linear_value_head_dim:
            return "linear attention's key and value heads must be of one size"
        return super().refusal()

    def transforms(self) -> dict[str, Transform]:
        return {
            **dict.fromkeys(_NORMS, PlusOne()),
            "ssm_conv1d": Squeezed(axis=1),
            "ssm_a": NegativeExp(),
            "ffn_gate_inp_shexp": Squeezed(axis=0),
        }

    def settings(self) -> Metadata:
        return super().settings() | {
            "full_attention_interval": period_of(self.config.layer_types) or 0,
            "ssm.inner_size": self.config.linear_num_value_heads * self.config.linear_value_head_dim,
        }
