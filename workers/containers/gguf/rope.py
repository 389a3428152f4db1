"""How GGUF states rotary position settings. `rope` is the `rope_parameters` of transformers' config."""

import math
from collections.abc import Mapping
from typing import Any

from gguf import GGUFValueType

from workers.containers.gguf.header import Metadata, Typed

ROPE_DIVISORS = "rope_freqs.weight"
_FIXED_IN_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True}


def _magnitude(factor: float, weight: float = 1) -> float:
    """What YaRN multiplies queries and keys by."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def rope_refusal(rope: Mapping[str, Any]) -> str | None:
    kind = rope["rope_type"]
    return None if kind in ("default", "linear", "llama3", "yarn") else f"it has no {kind} rope scaling here"


def yarn_differences(rope: Mapping[str, Any]) -> dict[str, str]:
    """By the setting that llama.cpp ignores."""
    fixed = _FIXED_IN_YARN.items() if rope["rope_type"] == "yarn" else ()
    return {
        key: f"it takes YaRN's {key} to be {usual}"
        for key, usual in fixed
        if rope.get(key) not in (None, usual)
    }


def _yarn_settings(rope: Mapping[str, Any], context_length: int) -> Metadata:
    original = rope["original_max_position_embeddings"]
    factor = float(rope.get("factor") or context_length / original)
    wanted = _magnitude(factor)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        wanted = _magnitude(factor, rope["mscale"]) / _magnitude(factor, rope["mscale_all_dim"])
    return {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.original_context_length": original,
        # llama.cpp applies the usual magnitude on top of this one.
        "rope.scaling.attn_factor": (rope.get("attention_factor") or wanted) / _magnitude(factor),
    }


def rope_settings(rope: Mapping[str, Any], head_size: int, context_length: int) -> Metadata:
    rotated = int(head_size * rope.get("partial_rotary_factor", 1))
    settings: Metadata = {"rope.freq_base": float(rope["rope_theta"]), "rope.dimension_count": rotated}
    if rope.get("mrope_section"):
        settings["rope.dimension_sections"] = Typed(GGUFValueType.INT32, [*rope["mrope_section"], 0])
    if rope["rope_type"] == "linear":
        settings |= {"rope.scaling.type": "linear", "rope.scaling.factor": float(rope["factor"])}
    return settings | (_yarn_settings(rope, context_length) if rope["rope_type"] == "yarn" else {})


def rope_divisors(rope: Mapping[str, Any], head_size: int) -> tuple[float, ...]:
    """Llama 3 divides slow frequencies by `factor`, leaves fast ones, and blends between."""
    if rope["rope_type"] != "llama3":
        return ()
    divisors, low, high = [], rope["low_freq_factor"], rope["high_freq_factor"]
    for pair in range(0, head_size, 2):
        turns = rope["original_max_position_embeddings"] / (
            2 * math.pi * rope["rope_theta"] ** (pair / head_size)
        )
        unscaled = 0 if turns <= low else 1 if turns >= high else (turns - low) / (high - low)
        divisors.append(1 / (unscaled + (1 - unscaled) / rope["factor"]))
    return tuple(divisors)


def rope_from_gguf(settings: Mapping[str, Any], head_size: int) -> dict[str, Any]:
    factor = settings.get("rope.scaling.factor") or 1.0
    scaling = settings.get("rope.scaling.type", "none" if factor == 1 else "linear")
    rope = {"rope_type": "default", "rope_theta": settings.get("rope.freq_base", 10000.0)}
    rope["partial_rotary_factor"] = settings.get("rope.dimension_count", head_size) / head_size
    if sections := settings.get("rope.dimension_sections"):
        rope["mrope_section"] = sections[:3]
    if scaling != "none":
        rope |= {"rope_type": scaling, "factor": factor}
    if scaling == "yarn":
        original = settings.get("rope.scaling.original_context_length", settings["context_length"])
        rope["original_max_position_embeddings"] = original
        rope["attention_factor"] = settings.get("rope.scaling.attn_factor", 1) * _magnitude(factor)
    return rope
