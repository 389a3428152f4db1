"""Qwen3-VL's language models: Qwen3 with positions in three dimensions."""

from collections.abc import Mapping
from typing import Any

from workers.containers.gguf.families.base import EXPERTS, FEED_FORWARD
from workers.containers.gguf.families.qwen import Qwen3, Qwen3Moe
from workers.containers.gguf.header import Metadata


class Qwen3Vl(Qwen3):
    name = "qwen3vl"

    @property
    def rope(self) -> Mapping[str, Any]:
        return {"mrope_section": (24, 20, 20), **self.config.rope_parameters}

    def unscaled_stems(self) -> tuple[str, ...]:
        return (*FEED_FORWARD, *EXPERTS)

    def settings(self) -> Metadata:
        """Early blocks each add one of the tower's features. An mmproj with another number does not load."""
        tower = self.saved.get("vision_config")
        layers = tower.get("deepstack_visual_indexes") if isinstance(tower, dict) else None
        return super().settings() | {"n_deepstack_layers": len(layers) if isinstance(layers, list) else 3}


class Qwen3VlMoe(Qwen3Vl):
    name = "qwen3vlmoe"
    keys, fixed = Qwen3Moe.keys, Qwen3Moe.fixed
