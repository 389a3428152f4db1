"""What families share whose sliding blocks have a rope of their own."""

from collections.abc import Mapping
from typing import Any

from workers.containers.gguf.families.llama import Llama
from workers.containers.gguf.header import Metadata


class Sliding(Llama):
    keys = Llama.keys | {"sliding_window": "attention.sliding_window"}
    pairs_rotary = False

    @property
    def rope(self) -> Mapping[str, Any]:
        return self.config.rope_parameters["full_attention"]

    @property
    def sliding_rope(self) -> Mapping[str, Any]:
        return self.config.rope_parameters["sliding_attention"]

    def refusal(self) -> str | None:
        if (
            self.sliding_rope["rope_type"] != "default"
            or self.sliding_rope.get("partial_rotary_factor", 1) != 1
        ):
            return "the rope of sliding blocks must be plain"
        return super().refusal()

    def settings(self) -> Metadata:
        return super().settings() | {"rope.freq_base_swa": float(self.sliding_rope["rope_theta"])}
