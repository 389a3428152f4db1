"""Rotary position settings, and how GGUF states them."""

import math
from typing import Any, Literal, Self

from pydantic import ConfigDict, model_serializer, model_validator

from cluster.documents import Value
from workers.architectures.base import Count, Positive
from workers.containers.gguf_header import Metadata


class Rope(Value):
    model_config = ConfigDict(extra="ignore")

    rope_type: Literal["default", "linear", "llama3"] = "default"
    rope_theta: Positive = 10000.0
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    original_max_position_embeddings: Count = 8192
    partial_rotary_factor: float = 1.0

    @model_validator(mode="after")
    def _is_expressible(self) -> Self:
        if self.partial_rotary_factor != 1 or self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("partial_rotary_factor must be 1, and high_freq_factor above low_freq_factor")
        return self

    @model_serializer
    def _only_what_the_type_reads(self) -> dict[str, Any]:
        llama3 = ["factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"]
        names = {"default": [], "linear": ["factor"], "llama3": llama3}[self.rope_type]
        return {name: getattr(self, name) for name in ["rope_type", "rope_theta", *names]}

    def gguf_settings(self, head_size: int) -> Metadata:
        settings: Metadata = {"rope.freq_base": self.rope_theta, "rope.dimension_count": head_size}
        if self.rope_type == "linear":
            settings |= {"rope.scaling.type": "linear", "rope.scaling.factor": self.factor}
        return settings

    def computed_tensors(self, head_size: int) -> dict[str, tuple[float, ...]]:
        """Llama 3 divides slow frequencies by `factor`, leaves fast ones, and blends between."""
        if self.rope_type != "llama3":
            return {}
        divisors = []
        for pair in range(0, head_size, 2):
            turns = self.original_max_position_embeddings / (
                2 * math.pi * self.rope_theta ** (pair / head_size)
            )
            blend = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
            unscaled = min(max(blend, 0.0), 1.0)
            divisors.append(1 / (unscaled + (1 - unscaled) / self.factor))
        return {"rope_freqs.weight": tuple(divisors)}


def gather_rope(config: dict[str, Any]) -> Any:
    """Older configs spread these settings over `rope_theta` and `rope_scaling`."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(given, dict):
        return given
    outer = {name: config[name] for name in ("rope_theta", "partial_rotary_factor") if config.get(name)}
    return {**outer, "rope_type": given.get("type", "default"), **given}
