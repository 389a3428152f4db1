"""GGUF variants as data. Those with llama.cpp's names give each tensor the type llama-quantize gives it."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Place:
    """Where a matrix sits, as far as the mixes care."""

    block: int
    blocks: int
    queries_per_key: int
    is_calibrated: bool


@dataclass(frozen=True)
class Where:
    description: str
    holds: Callable[[Place], bool]


@dataclass(frozen=True)
class Widen:
    stems: tuple[str, ...]
    type: str
    where: Where


@dataclass(frozen=True)
class Mix:
    file_type: int  # `general.file_type`
    default: str
    widen: tuple[Widen, ...] = ()  # The first that applies wins.
    head: str = "Q6_K"  # Also tied embeddings.
    embedding: str | None = None
    protects_ends: bool = False  # Only a rule that names them can change the head and embeddings.


def _is_sensitive(at: Place) -> bool:
    eighth = at.blocks // 8
    return at.block < eighth or at.block >= 7 * at.blocks // 8 or (at.block - eighth) % 3 == 2


_SENSITIVE = Where("in the outer eighths and every third block", _is_sensitive)
_LIKE_70B = Where("in 80-block grouped-query models", lambda at: at.blocks == 80 and at.queries_per_key > 1)
_VALUES = ("attn_v", "attn_qkv")
_DOWN = ("ffn_down",)

MIXES: dict[str, Mix] = {
    "Q4_K_M": Mix(
        15, "Q4_K", (Widen(_VALUES + _DOWN, "Q6_K", _SENSITIVE), Widen(_VALUES, "Q5_K", _LIKE_70B))
    ),
    "Q6_K": Mix(18, "Q6_K"),
    "Q8_0": Mix(7, "Q8_0", head="Q8_0"),
    "NVFP4": Mix(39, "NVFP4", embedding="F16", protects_ends=True),
    "F16": Mix(1, "F16", head="F16"),
    "BF16": Mix(32, "BF16", head="BF16"),
    "F32": Mix(0, "F32", head="F32"),
}

# For rows that are not a whole number of blocks. Where this does not fit either, F16.
ROW_FALLBACKS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0", "NVFP4": "Q5_0"}
