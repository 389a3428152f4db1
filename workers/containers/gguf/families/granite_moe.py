"""Granite MoE."""

from workers.containers.gguf.families.granite import Granite


class GraniteMoe(Granite):
    name = "granitemoe"
    keys = Granite.keys | {"num_local_experts": "expert_count", "num_experts_per_tok": "expert_used_count"}
    names = {"block_sparse_moe.router.weight": "ffn_gate_inp.weight"}

    def unscaled_stems(self) -> tuple[str, ...]:
        return ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
