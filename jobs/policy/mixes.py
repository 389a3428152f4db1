"""GGUF variants as data. Those with llama.cpp's names give each tensor the type llama-quantize gives it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from workers.tensors import FLOAT_TYPES


@dataclass(frozen=True)
class Place:
    """Where a matrix sits, as far as the mixes care."""

    # llama-quantize counts the matrices of a kind, so in a hybrid these are not the blocks.
    block: int
    blocks: int
    number: int  # Among those of its kind, of which a block with shared experts has two.
    queries_per_key: int  # In the first block. Zero if that has no attention.
    is_calibrated: bool
    experts: int
    is_70b: bool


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


_ALL = Where("in every block", lambda at: True)
_SENSITIVE = Where("in the outer eighths and every third block", _is_sensitive)
_FIRST_TWO = Where("in the first two blocks", lambda at: at.block < 2)
_FIRST_FOUR = Where("in the first four blocks", lambda at: at.block < 4)
_FIRST_SIXTEENTH = Where("in the first sixteenth", lambda at: at.block < at.blocks // 16)
_FIRST_EIGHTH = Where("in the first eighth", lambda at: at.block < at.blocks // 8)
_EARLY_WITH_DATA = Where(
    "in the first eighth, with data", lambda at: at.is_calibrated and _FIRST_EIGHTH.holds(at)
)
_EARLY_WITHOUT_DATA = Where(
    "in the first eighth, without data", lambda at: not at.is_calibrated and _FIRST_EIGHTH.holds(at)
)
_MIDDLE = Where("between the outer eighths", lambda at: at.blocks // 8 <= at.block < 7 * at.blocks // 8)
_FIRST_FEW = Where("in the first few", lambda at: at.number < at.blocks // 8)
_FOUR_EXPERTS = Where("in mixtures of four or more experts", lambda at: at.experts >= 4)
_SHARED_KEYS = Where("where four or more query heads share a key", lambda at: at.queries_per_key >= 4)
_LIKE_70B = Where("in models of the 70B class", lambda at: at.is_70b)
_EIGHT_EXPERTS = Where("in mixtures of eight experts", lambda at: at.experts == 8)

VALUES, _OUT = ("attn_v", "attn_qkv", "attn_kv_b"), ("attn_output",)
DOWN = ("ffn_down", "ffn_down_exps", "ffn_down_shexp")
GATE = ("ffn_gate", "ffn_gate_exps", "ffn_gate_shexp", "ffn_gate_up_exps")
UP = ("ffn_up", "ffn_up_exps", "ffn_up_shexp")
_STACKS = ("ffn_gate_exps", "ffn_up_exps", "ffn_gate_up_exps", "ffn_down_exps")
_VALUES_OF_70B = Widen(VALUES, "Q5_K", _LIKE_70B)
_SENSITIVE_TO_Q6_K = Widen(VALUES + DOWN, "Q6_K", _SENSITIVE)
_IQ4 = (Widen(VALUES, "Q5_K", _SHARED_KEYS), Widen(DOWN, "Q5_K", _EARLY_WITHOUT_DATA))
_SHARED_VALUES_TO_Q4_K = Widen(VALUES, "Q4_K", _SHARED_KEYS)
_SHARED_VALUES_OF_70B = Widen(
    VALUES, "Q5_K", Where(_LIKE_70B.description, lambda at: _LIKE_70B.holds(at) and _SHARED_KEYS.holds(at))
)
_SHARED_VALUES = (_SHARED_VALUES_OF_70B, _SHARED_VALUES_TO_Q4_K)
_SENSITIVE_OF_EIGHT = Where(
    f"{_SENSITIVE.description}, of eight experts", lambda at: at.experts == 8 and _is_sensitive(at)
)


def _under_three_bits(file_type: int, default: str, wider: str, output: str) -> Mix:
    widen = (
        _SHARED_VALUES_TO_Q4_K,
        Widen(VALUES, "Q4_K", _FOUR_EXPERTS),
        Widen(VALUES, wider, _ALL),
        Widen(("attn_k",), "Q4_K", _EIGHT_EXPERTS),
        Widen(DOWN, wider, _FIRST_FEW),
        Widen(_OUT, "Q5_K", _EIGHT_EXPERTS),
        *([Widen(_OUT, output, _ALL)] if output != default else []),
    )
    return Mix(file_type, default, widen, head="Q5_K", embedding=wider)


MIXES: dict[str, Mix] = {
    "IQ1_S": _under_three_bits(24, "IQ1_S", "Q2_K", output="IQ2_XXS"),
    "IQ1_M": _under_three_bits(31, "IQ1_M", "Q2_K", output="IQ2_XXS"),
    "IQ2_XXS": _under_three_bits(19, "IQ2_XXS", "Q2_K", output="IQ2_XXS"),
    "IQ2_XS": _under_three_bits(20, "IQ2_XS", "Q2_K", output="IQ2_XS"),
    "IQ2_S": _under_three_bits(28, "IQ2_XS", "IQ3_S", output="IQ3_S"),
    "IQ2_M": _under_three_bits(29, "IQ2_S", "IQ3_S", output="IQ3_S"),
    "IQ3_XXS": Mix(
        23,
        "IQ3_XXS",
        (*_SHARED_VALUES, Widen(("attn_q", "attn_k"), "IQ2_S", _ALL), Widen(_OUT, "IQ3_S", _ALL)),
        head="Q5_K",
        embedding="IQ3_S",
    ),
    "IQ3_XS": Mix(
        22,
        "IQ3_S",
        (*_SHARED_VALUES, Widen(("attn_q", "attn_k"), "IQ3_XXS", _ALL), Widen(GATE + UP, "IQ3_XXS", _MIDDLE)),
    ),
    "IQ3_S": Mix(26, "IQ3_S", _SHARED_VALUES),
    "IQ3_M": Mix(
        27,
        "IQ3_S",
        (
            _VALUES_OF_70B,
            Widen(VALUES + _OUT, "Q4_K", _ALL),
            Widen(DOWN, "Q4_K", _FIRST_EIGHTH),
            Widen(DOWN, "Q4_K", _SENSITIVE_OF_EIGHT),
        ),
    ),
    "Q2_K_S": Mix(21, "Q2_K", (*_SHARED_VALUES, Widen(DOWN, "Q4_K", _FIRST_EIGHTH))),
    "Q2_K": Mix(
        10, "Q2_K", (_VALUES_OF_70B, _SHARED_VALUES_TO_Q4_K, Widen(VALUES + DOWN + _OUT, "Q3_K", _ALL))
    ),
    "Q3_K_S": Mix(11, "Q3_K", (_VALUES_OF_70B,)),
    "Q3_K_M": Mix(
        12,
        "Q3_K",
        (
            _VALUES_OF_70B,
            Widen(VALUES, "Q5_K", _FIRST_TWO),
            Widen(DOWN, "Q5_K", _FIRST_SIXTEENTH),
            Widen(VALUES + DOWN + _OUT, "Q4_K", _ALL),
        ),
    ),
    "Q3_K_L": Mix(13, "Q3_K", (Widen(VALUES + DOWN + _OUT, "Q5_K", _ALL),)),
    "IQ4_XS": Mix(30, "IQ4_XS", _IQ4),
    "IQ4_NL": Mix(25, "IQ4_NL", _IQ4),
    "Q4_0": Mix(2, "Q4_0", (Widen(DOWN, "Q4_1", _EARLY_WITH_DATA),)),
    "Q4_1": Mix(3, "Q4_1"),
    "Q4_K_S": Mix(
        14, "Q4_K", (_VALUES_OF_70B, Widen(VALUES, "Q5_K", _FIRST_FOUR), Widen(DOWN, "Q5_K", _FIRST_EIGHTH))
    ),
    "Q4_K_M": Mix(15, "Q4_K", (_SENSITIVE_TO_Q6_K, _VALUES_OF_70B)),
    "Q5_0": Mix(8, "Q5_0", (Widen(DOWN, "Q5_1", _EARLY_WITH_DATA),)),
    "Q5_1": Mix(9, "Q5_1"),
    "Q5_K_S": Mix(16, "Q5_K"),
    "Q5_K_M": Mix(17, "Q5_K", (_SENSITIVE_TO_Q6_K,)),
    "Q6_K": Mix(18, "Q6_K"),
    "MXFP4_MOE": Mix(
        38, "Q8_0", (Widen(_STACKS, "MXFP4", Where("in stacks of experts", lambda at: True)),), head="Q8_0"
    ),
    "Q8_0": Mix(7, "Q8_0", head="Q8_0"),
    "MXFP4": Mix(38, "MXFP4", embedding="Q6_K"),
    "NVFP4": Mix(39, "NVFP4", embedding="F16", protects_ends=True),
    "F16": Mix(1, "F16", head="F16"),
    "BF16": Mix(32, "BF16", head="BF16"),
    "F32": Mix(0, "F32", head="F32"),
}


def _for_eight_experts(name: str, mix: Mix) -> Mix:
    """llama-quantize widens these first. Its other rule for `attn_output` then does not apply."""
    if name in ("NVFP4", "MXFP4", "MXFP4_MOE", *FLOAT_TYPES) or name.startswith(("IQ1", "IQ2")):
        return mix
    is_narrow = name in ("Q2_K", "Q3_K_S", "Q3_K_M", "Q4_K_S", "Q4_K_M") or name.startswith("IQ")
    first = (
        Widen((*VALUES, "attn_k"), "Q8_0", _EIGHT_EXPERTS),
        Widen(_OUT, "Q5_K" if is_narrow else mix.default, _EIGHT_EXPERTS),
    )
    return replace(mix, widen=first + mix.widen)


MIXES = {name: _for_eight_experts(name, mix) for name, mix in MIXES.items()}
# Publishers' names for a mix whose embeddings and head are in Q8_0.
WIDE_ENDED = {"Q2_K_L": "Q2_K", "Q3_K_XL": "Q3_K_L", "Q4_K_L": "Q4_K_M", "Q5_K_L": "Q5_K_M", "Q6_K_L": "Q6_K"}
MIXES |= {name: replace(MIXES[base], head="Q8_0", embedding="Q8_0") for name, base in WIDE_ENDED.items()}
ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}

# For rows that are not a whole number of blocks. Where this does not fit either, F16.
ROW_FALLBACKS = {
    "Q2_K": "Q4_0",
    "Q3_K": "Q4_0",
    "Q4_K": "Q5_0",
    "Q5_K": "Q5_1",
    "Q6_K": "Q8_0",
    **dict.fromkeys(("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_XS"), "IQ4_NL"),
    "NVFP4": "Q5_0",
}
