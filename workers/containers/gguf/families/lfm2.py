"""LFM2, dense and MoE: short convolutions with some attention."""

from workers.containers.gguf.families.base import EXPERTS, FEED_FORWARD
from workers.containers.gguf.families.experts import EXPERT_KEYS, ROUTERS_BIAS, SIGMOID
from workers.containers.gguf.families.llama import Llama
from workers.containers.gguf.header import Metadata
from workers.containers.gguf.transforms import Squeezed, Transform


class Lfm2(Llama):
    name = "lfm2"
    keys = Llama.keys_without("rms_norm_eps") | {
        "norm_eps": "attention.layer_norm_rms_epsilon",
        "conv_L_cache": "shortconv.l_cache",
    }
    fixed = {"conv_bias": (False,)}
    pairs_rotary = False

    def unscaled_stems(self) -> tuple[str, ...]:
        return (*FEED_FORWARD, *EXPERTS)

    def transforms(self) -> dict[str, Transform]:
        return {"shortconv.conv": Squeezed(axis=1)}

    def settings(self) -> Metadata:
        # The model derives its true width from the config's.
        widths = (shape[0] for name, shape in self.shapes.items() if name.endswith(".feed_forward.w1.weight"))
        return super().settings() | {
            "feed_forward_length": next(widths, 0),
            "attention.head_count_kv": self.key_heads_by_block(),
        }


class Lfm2Moe(Lfm2):
    name = "lfm2moe"
    keys = Lfm2.keys | EXPERT_KEYS | {"num_dense_layers": "leading_dense_block_count"}
    fixed = Lfm2.fixed | {
        "use_expert_bias": (True,),
        "norm_topk_prob": (True,),
        "routed_scaling_factor": (1,),
    }
    names = {"feed_forward.expert_bias": ROUTERS_BIAS}

    def settings(self) -> Metadata:
        return super().settings() | SIGMOID
