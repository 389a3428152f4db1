"""Which GPUs vLLM serves a safetensors variant on, and across how many it can split each matrix."""

import re
from collections.abc import Mapping
from typing import Any

from cluster.documents import Value
from jobs.policy.schemes import GPUS, scheme_of
from quantfleet_kernels.formats import ALL_FORMATS, TILE
from workers.containers.base import Slot, TensorType
from workers.model.config import language_config

_PARALLEL_SIZES = (1, 2, 4, 8, 16)
_GPUS_WITH_AN_FP8_CACHE = GPUS[2:]  # On Ampere, only some of vLLM's attention backends take E4M3.
# Each GPU gets some of the columns of these, and some of the rows of the others.
_WRITERS = re.compile(r"\.(o_proj|out_proj|down_proj|wo|w2|dense|dense_4h_to_h|c_proj|fc2|output_linear)[._]")
_KEYS_AND_VALUES = re.compile(r"\.[kv]_proj\.")
_NEVER_SPLIT = re.compile(r"\.(q_a_proj|kv_a_proj_with_mqa)\.")


class Hardware(Value):
    """By the rules in vLLM's source. It is not a test."""

    gpus: list[str]  # NVIDIA's generations.
    tensor_parallel_sizes: list[int]  # Of the powers of two up to 16.
    notes: list[str] = []

    def __str__(self) -> str:
        sizes = ", ".join(map(str, self.tensor_parallel_sizes))
        return " ".join([f"serves on {', '.join(self.gpus)}, at tensor-parallel size {sizes}.", *self.notes])


def _splits(slot: Slot, kind: TensorType, size: int, key_heads: int) -> bool:
    """Whether no group or tile would lie on two GPUs."""
    fmt, (rows, columns) = ALL_FORMATS[kind.type], slot.shape
    tile = TILE if fmt.row_scale and fmt.row_scale.in_tiles else 1
    if _WRITERS.search(slot.name):
        return columns % (size * (fmt.grids.group_size if fmt.grids else tile)) == 0
    if _KEYS_AND_VALUES.search(slot.name):  # With more GPUs than heads, each has a copy of one.
        size = min(size, key_heads)
    return bool(_NEVER_SPLIT.search(slot.name)) or rows % (size * tile) == 0


def _parallel_sizes(config: Mapping[str, Any], quantized: Mapping[Slot, TensorType]) -> list[int]:
    stated = [config.get(key) for key in ("num_attention_heads", "num_key_value_heads")]
    heads = stated[0] if isinstance(stated[0], int) else _PARALLEL_SIZES[-1]
    key_heads = stated[1] if isinstance(stated[1], int) and stated[1] > 0 else heads
    sizes = (n for n in _PARALLEL_SIZES[1:] if heads % n == 0 and 0 in (key_heads % n, n % key_heads))
    return [1, *(n for n in sizes if all(_splits(*each, n, key_heads) for each in quantized.items()))]


def hardware_for(config: dict[str, Any], types: Mapping[Slot, TensorType]) -> Hardware:
    used = {slot: scheme for slot, kind in types.items() if (scheme := scheme_of(kind))}
    schemes = list(dict.fromkeys(used.values()))
    limits = [scheme.gpus for scheme in schemes]
    notes = [f"{scheme.name} {scheme.caveat}." for scheme in schemes if scheme.caveat]
    if any(kind.scales_cache for kind in types.values()):
        limits.append(_GPUS_WITH_AN_FP8_CACHE)
        notes.append("Its KV cache is FP8.")
    sizes = _parallel_sizes(language_config(config), {slot: types[slot] for slot in used})
    no_experts = {slot: types[slot] for slot in used if slot.spec.expert is None}
    if more := [str(n) for n in _parallel_sizes(language_config(config), no_experts) if n not in sizes]:
        notes.append(f"With --enable-expert-parallel, its groups also allow {', '.join(more)}.")
    gpus = [gpu for gpu in GPUS if all(gpu in limit for limit in limits)]
    return Hardware(gpus=gpus, tensor_parallel_sizes=sizes, notes=notes)
