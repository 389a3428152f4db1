"""Rotary position settings, and how GGUF states them."""

import math
from collections.abc import Mapping
from typing import Any, Literal, Self

from gguf import GGUFValueType
from pydantic import ConfigDict, Field, model_serializer, model_validator

from cluster.documents import Value
from workers.architectures.base import Count, Positive
from workers.containers.gguf.header import Metadata, Typed

ROPE_DIVISORS = "rope_freqs.weight"


class Rope(Value):
    model_config = ConfigDict(extra="ignore")

    rope_type: Literal["default", "linear", "llama3"] = "default"
    rope_theta: Positive = 10000.0
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    original_max_position_embeddings: Count = 8192
    partial_rotary_factor: float = Field(default=1.0, gt=0, le=1)
    mrope_section: tuple[Count, Count, Count] | None = None

    @model_validator(mode="after")
    def _is_expressible(self) -> Self:
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must be above low_freq_factor")
        return self

    @model_serializer
    def _only_what_the_type_reads(self) -> dict[str, Any]:
        llama3 = ["factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"]
        names = {"default": [], "linear": ["factor"], "llama3": llama3}[self.rope_type]
        names += ["partial_rotary_factor", "mrope_section"] if self.mrope_section else []
        return {name: getattr(self, name) for name in ["rope_type", "rope_theta", *names]}

    def gguf_settings(self, head_size: int) -> Metadata:
        rotated = int(head_size * self.partial_rotary_factor)
        settings: Metadata = {"rope.freq_base": self.rope_theta, "rope.dimension_count": rotated}
        if self.mrope_section:
            settings["rope.dimension_sections"] = Typed(GGUFValueType.INT32, [*self.mrope_section, 0])
        if self.rope_type == "linear":
            settings |= {"rope.scaling.type": "linear", "rope.scaling.factor": self.factor}
        return settings

    def divisors(self, head_size: int) -> tuple[float, ...]:
        """Llama 3 divides slow frequencies by `factor`, leaves fast ones, and blends between."""
        if self.rope_type != "llama3":
            return ()
        divisors = []
        for pair in range(0, head_size, 2):
            turns = self.original_max_position_embeddings / (
                2 * math.pi * self.rope_theta ** (pair / head_size)
            )
            blend = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
            unscaled = min(max(blend, 0.0), 1.0)
            divisors.append(1 / (unscaled + (1 - unscaled) / self.factor))
        return tuple(divisors)


def gather_rope(config: dict[str, Any]) -> Any:
    """Older configs spread these settings over `rope_theta` and `rope_scaling`."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(given, dict):
        return given
    outer = {name: config[name] for name in ("rope_theta", "partial_rotary_factor") if config.get(name)}
    return {**outer, "rope_type": given.get("type", "default"), **given}


def rope_from_gguf(settings: Mapping[str, Any], head_size: int) -> dict[str, Any]:
    scaling = settings.get("rope.scaling.type", "linear" if "rope.scaling.factor" in settings else "none")
    return {
        "rope_type": "default" if scaling == "none" else scaling,
        "rope_theta": settings.get("rope.freq_base", 10000.0),
        "factor": settings.get("rope.scaling.factor") or 1.0,
        "partial_rotary_factor": settings.get("rope.dimension_count", head_size) / head_size,
        "mrope_section": settings.get("rope.dimension_sections", [])[:3] or None,
    }
