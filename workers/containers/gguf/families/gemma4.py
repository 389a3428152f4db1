"""Gemma 4. Its blocks differ in their heads and widths, and the last may reuse others' keys and values."""

from collections.abc import Mapping
from typing import Any

from gguf import GGUFValueType

from workers.containers.gguf.families.base import by_block
from workers.containers.gguf.families.sliding import Sliding
from workers.containers.gguf.header import Metadata, Typed
from workers.containers.gguf.rope import ROPE_DIVISORS

_NEVER_TURNS = 1e30


class Gemma4(Sliding):
    name = "gemma4"
    keys = Sliding.keys_without("head_dim", "num_key_value_heads") | {
        "final_logit_softcapping": "final_logit_softcapping",
        "num_kv_shared_layers": "attention.shared_kv_layers",
        "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    }
    fixed = {"hidden_activation": ("gelu_pytorch_tanh", "gelu_new"), "attention_bias": (False,)}
    names = {
        "layer_scalar": "layer_output_scale.weight",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
    }

    def _head_sizes(self, kind: str) -> set[int]:
        blocks = zip(self.config.per_layer_config, self.config.layer_types, strict=True)
        return {block.head_dim for block, own in blocks if own == kind}

    @property
    def head_size(self) -> int:
        return max(self._head_sizes("full_attention"))

    @property
    def rope(self) -> Mapping[str, Any]:
        return {"rope_type": "default", "rope_theta": super().rope["rope_theta"]}  # The divisors do the rest.

    def refusal(self) -> str | None:
        config, kinds = self.config, self.config.layer_types
        if super().rope["rope_type"] != "proportional":
            return "the rope of full blocks must be proportional"
        if any(len(self._head_sizes(kind)) > 1 for kind in kinds):
            return "blocks of one kind must have heads of one size"
        owners = kinds[: len(kinds) - config.num_kv_shared_layers]
        if config.num_kv_shared_layers and owners[-2:] != ["sliding_attention", "full_attention"]:
            return "the last two blocks with keys of their own must be a sliding and then a full one"
        if (
            getattr(config, "hidden_size_per_layer_input", 0)
            and config.vocab_size_per_layer_input != config.vocab_size
        ):
            return "vocab_size_per_layer_input must equal vocab_size"
        return super().refusal()

    def unscaled_stems(self) -> tuple[str, ...]:
        return ("ffn_down_exps",)  # Its scale's name is taken.

    def computed_tensors(self) -> dict[str, tuple[float, ...]]:
        rope, pairs = super().rope, self.head_size // 2
        turning = int(rope.get("partial_rotary_factor", 1) * pairs)
        return {
            ROPE_DIVISORS: (float(rope.get("factor", 1)),) * turning + (_NEVER_TURNS,) * (pairs - turning)
        }

    def settings(self) -> Metadata:
        config, narrow = self.config, max(self._head_sizes("sliding_attention"), default=self.head_size)
        settings: Metadata = super().settings() | {
            "attention.sliding_window_pattern": Typed(
                GGUFValueType.BOOL, [kind == "sliding_attention" for kind in config.layer_types]
            ),
            "attention.head_count_kv": by_block(
                [each.num_key_value_heads for each in config.per_layer_config]
            ),
            "feed_forward_length": by_block(
                [shape[0] for name, shape in self.shapes.items() if name.endswith(".mlp.up_proj.weight")]
            ),
            "attention.key_length_swa": narrow,
            "attention.value_length_swa": narrow,
            "rope.dimension_count_swa": narrow,
        }
        if getattr(config, "enable_moe_block", False):
            settings["expert_count"], settings["expert_used_count"] = config.num_experts, config.top_k_experts
            settings["expert_feed_forward_length"] = config.moe_intermediate_size
        return settings
