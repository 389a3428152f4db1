"""Phi-3 and Phi-4. Their fused matrices stay fused."""

import math
from collections.abc import Mapping
from typing import Any

from workers.containers.gguf.families.base import FEED_FORWARD
from workers.containers.gguf.families.llama import Llama
from workers.containers.gguf.header import Metadata


class Phi3(Llama):
    name = "phi3"
    pairs_rotary = False
    rotates_part = True

    @property
    def rope(self) -> Mapping[str, Any]:
        return {**super().rope, "rope_type": "default"}  # LongRoPE is two tensors and two keys on top.

    @property
    def _short_context(self) -> int | None:
        return (
            super().rope["original_max_position_embeddings"]
            if super().rope["rope_type"] == "longrope"
            else None
        )

    def warnings(self) -> list[str]:
        if not self._short_context:
            return super().warnings()
        said = (
            f"Given a context of over {self._short_context:,} tokens, llama.cpp uses LongRoPE's long factors"
        )
        return [*super().warnings(), f"{said} for short texts too."]

    def unscaled_stems(self) -> tuple[str, ...]:
        return FEED_FORWARD

    def computed_tensors(self) -> dict[str, tuple[float, ...]]:
        rope, kinds = super().rope, ("long", "short") if self._short_context else ()
        return {f"rope_factors_{kind}.weight": tuple(map(float, rope[f"{kind}_factor"])) for kind in kinds}

    def settings(self) -> Metadata:
        if not (short := self._short_context):
            return super().settings()
        factor = self.rope.get("factor") or self.config.max_position_embeddings / short
        usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(short))
        return super().settings() | {
            "rope.scaling.original_context_length": short,
            "rope.scaling.attn_factor": float(self.rope.get("attention_factor") or usual),
        }
