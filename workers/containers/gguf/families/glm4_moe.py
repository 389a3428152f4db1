"""GLM-4.5 to 4.7."""

from workers.containers.gguf.families.base import EXPERTS, FEED_FORWARD
from workers.containers.gguf.families.experts import ROUTERS_BIAS, routed_settings
from workers.containers.gguf.families.llama import Llama
from workers.containers.gguf.header import Metadata


class Glm4Moe(Llama):
    name = "glm4moe"
    keys = Llama.keys | {"first_k_dense_replace": "leading_dense_block_count"}
    names = {"mlp.gate.e_score_correction_bias": ROUTERS_BIAS}
    pairs_rotary = False
    rotates_part = True

    def unscaled_stems(self) -> tuple[str, ...]:
        return (*FEED_FORWARD, *EXPERTS)

    def settings(self) -> Metadata:
        return super().settings() | routed_settings(self.config)
