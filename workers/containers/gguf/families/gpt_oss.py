"""gpt-oss: attention with sinks, and experts whose gate and up rows alternate."""

from workers.containers.gguf.families.base import EXPERTS, period_of
from workers.containers.gguf.families.experts import COUNT_KEYS
from workers.containers.gguf.families.llama import Llama
from workers.containers.gguf.header import Metadata
from workers.containers.gguf.transforms import Share


class GptOss(Llama):
    name = "gpt-oss"
    keys = Llama.keys | COUNT_KEYS | {"sliding_window": "attention.sliding_window"}
    fixed = {
        "swiglu_alpha": (1.702,),
        "swiglu_limit": (7,),
        "attention_bias": (True,),
        "tie_word_embeddings": (False,),
    }
    names = {"self_attn.sinks": "attn_sinks.weight"}
    pairs_rotary = False
    published_yarn = ("truncate",)

    def refusal(self) -> str | None:
        return (
            super().refusal()
            if period_of(self.config.layer_types)
            else "full attention must come at a fixed interval"
        )

    def unscaled_stems(self) -> tuple[str, ...]:
        return EXPERTS

    def shares(self) -> dict[str, dict[str, Share]]:
        even, odd = (Share(period=2, spans=((row, row + 1),)) for row in (0, 1))
        return {"mlp.experts.gate_up_proj": {"ffn_gate_exps": even, "ffn_up_exps": odd}}

    def settings(self) -> Metadata:
        return super().settings() | {
            "expert_feed_forward_length": self.config.intermediate_size,
            "attention.sliding_window_pattern": period_of(self.config.layer_types) or 0,
        }
