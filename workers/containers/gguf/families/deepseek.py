"""DeepSeek V3, Kimi K2 and GLM-4.7-Flash: latent attention and routed experts."""

from workers.containers.gguf.families.base import EXPERTS, FEED_FORWARD
from workers.containers.gguf.families.experts import ROUTERS_BIAS, routed_settings
from workers.containers.gguf.families.llama import Llama
from workers.containers.gguf.header import Metadata
from workers.containers.gguf.transforms import Share


class DeepSeek(Llama):
    name = "deepseek2"
    keys = Llama.keys | {
        "q_lora_rank": "attention.q_lora_rank",
        "kv_lora_rank": "attention.kv_lora_rank",
        "qk_head_dim": "attention.key_length_mla",
        "v_head_dim": "attention.value_length_mla",
    }
    fixed = Llama.fixed | {"rope_interleave": (True,), "attention_bias": (False,)}
    names = {"mlp.gate.e_score_correction_bias": ROUTERS_BIAS}
    pairs_rotary = False
    published_yarn = ("beta_fast",)  # Kimi K2's.

    @property
    def _is_dense(self) -> list[bool]:
        routers = {name.split(".")[-4] for name in self.shapes if name.endswith(".mlp.gate.weight")}
        return [str(block) not in routers for block in range(self.config.num_hidden_layers)]

    def refusal(self) -> str | None:
        config, rope = self.config, self.rope
        has_usual_yarn = rope.get("mscale") == rope.get("mscale_all_dim") and not rope.get("attention_factor")
        if rope["rope_type"] != "default" and not (rope.get("mscale") and has_usual_yarn):
            return "rope scaling must be YaRN with mscale equal to mscale_all_dim"
        if config.q_lora_rank and config.num_hidden_layers in (26, 27):
            return "with 26 or 27 blocks, q_lora_rank must be null"
        if self._is_dense != sorted(self._is_dense, reverse=True) or not config.n_shared_experts:
            return "dense blocks must come first, and the others must have a shared expert"
        return super().refusal()

    def unscaled_stems(self) -> tuple[str, ...]:
        return (*FEED_FORWARD, *EXPERTS, "attn_q", "output")

    def shares(self) -> dict[str, dict[str, Share]]:
        """llama.cpp never expands the latent. It takes queries into it, and attention's result out of it."""
        keys = self.config.qk_nope_head_dim
        both = keys + self.config.v_head_dim
        return {
            "self_attn.kv_b_proj": {
                "attn_v_b": Share(period=both, spans=((keys, both),), by_head=True),
                "attn_k_b": Share(period=both, spans=((0, keys),), by_head=True, is_transposed=True),
            }
        }

    def settings(self) -> Metadata:
        config = self.config
        settings = super().settings() | routed_settings(config)
        if self.rope["rope_type"] == "yarn":
            settings["rope.scaling.attn_factor"] = 1.0
            settings["rope.scaling.yarn_log_multiplier"] = 0.1 * self.rope["mscale_all_dim"]
        return settings | {
            "leading_dense_block_count": sum(self._is_dense),
            "attention.head_count_kv": 1,
            "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
            "attention.value_length": config.kv_lora_rank,
        }
