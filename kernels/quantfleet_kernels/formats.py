"""Block formats as data. The planner imports this, so it needs neither numba nor torch.

A scalar format decodes as `step * code + offset`, and a codebook format as `step * codeword`. A group of
adjacent columns shares one step and one offset, and a block is the groups that are stored together.
"""

import math
import struct
from dataclasses import dataclass
from typing import NamedTuple

KERNEL_REVISION = 5  # Raise this when the same arguments would give other bytes. A test checks.


class Grid(NamedTuple):
    """The numbers that a field can hold, and their bit patterns: integers, a small float type or a table."""

    low: float
    high: float
    finest_spacing: float = 1.0
    relative_spacing: float = 0.0  # 2 ** -mantissa_bits; zero for integers.
    bias: float = 0.0  # Added to the bit pattern. Negative integers are in two's complement.
    sign_bit: float = 0.0  # What a minus sign adds to a float's bit pattern.
    is_table: bool = False  # The points are TABLE_POINTS, stored by index. Only codes can be.


def integers(low: int, high: int, bias: int = 0) -> Grid:
    return Grid(float(low), float(high), bias=float(bias))


SYMMETRIC_INT8 = integers(-127, 127)
FP16 = Grid(-65504.0, 65504.0, 2.0**-24, 2.0**-10, sign_bit=2.0**15)
# The numbers that float16 and bfloat16 share, so that a scale is exact whichever of them a runtime uses.
EITHER_HALF = Grid(-65280.0, 65280.0, 2.0**-24, 2.0**-7, sign_bit=2.0**15)
E4M3 = Grid(-448.0, 448.0, 2.0**-9, 2.0**-3, sign_bit=2.0**7)
E2M1 = Grid(-6.0, 6.0, 2.0**-1, 2.0**-1, sign_bit=2.0**3)
UE4M3 = Grid(0.0, 448.0, 2.0**-9, 2.0**-3)
UE4M3_SMALLEST_NORMAL = 2.0**-6
E8M0 = Grid(2.0**-30, 2.0**40, 2.0**-30, 1.0, bias=96.0)  # Cut short, so float32 can sum squared errors.
TABLE_POINTS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
TABLE = Grid(float(TABLE_POINTS[0]), float(TABLE_POINTS[-1]), is_table=True)


@dataclass(frozen=True)
class Grids:
    """The grids on which a format stores the code, step and offset of `step * code + offset`."""

    group_size: int
    codes: Grid
    scales: Grid
    offsets: Grid | None = None
    # Block units are two fp16 multipliers that a block's groups share, ggml's d and dmin.
    # With them, step = d * scale and offset = -dmin * stored offset.
    has_block_units: bool = False
    has_zero_points: bool = False  # The offset is -step * stored offset.


RUN = 8  # The columns whose signs a codebook format stores together.
SHIFT = 1 / 8


@dataclass(frozen=True)
class Codebook:
    """A codeword stands for several adjacent columns. Its group's step is d * (2 * scale + 1)."""

    width: int  # Of a codeword.
    group_size: int
    multiplier: float = 1.0  # Of the entries of ggml's grid.
    top_scale: int = 15
    # For each run. With 7, a run has an even number of negatives. With none, codewords are signed.
    sign_bits: int = 0
    sign_span: int = RUN  # Without sign bits, so many columns share one that adds or subtracts SHIFT.


TILE = 128  # The side of the squares that FP8_BLOCK keeps a scale for.
ROW_RUN = 16  # Under a row's scale, error feedback rounds so many columns at a time.


@dataclass(frozen=True)
class RowScale:
    """A row is a byte for each code, then two bytes of scale."""

    codes: Grid
    trials: tuple[float, ...]  # Multiples of the scale that puts the row's largest weight on the top code.
    in_tiles: bool = False  # Then scales are powers of two, so that a tile's rows can share their largest.


@dataclass(frozen=True)
class Format:
    """A tensor type, under its ggml name if it has one."""

    name: str
    block_size: int
    block_bytes: int
    grids: Grids | None = None
    codec: str = "scalar"  # A key of `encode.CODECS`.
    has_tensor_scale: bool = False
    codebook: Codebook | None = None
    row_scale: RowScale | None = None

    @property
    def is_float(self) -> bool:
        return self.codec == "float"

    @property
    def is_fp8(self) -> bool:
        return self.row_scale is not None and self.row_scale.codes == E4M3

    @property
    def bits(self) -> float:
        return 8 * self.block_bytes / self.block_size

    @property
    def code_bits(self) -> int:
        """In safetensors, where codes are apart from their scales."""
        return 8 if self.bits >= 8 else 4

    @property
    def takes_feedback(self) -> bool:
        """Whether error feedback is worth its time. llama.cpp's rounding of inputs would hide it in Q8_0."""
        return not self.is_float and self.name != "Q8_0"

    def row_bytes(self, columns: int) -> int:
        return columns // self.block_size * self.block_bytes + 2 * bool(self.row_scale)


_FOUR_BITS = integers(0, 15)
_SIX_BITS = integers(0, 63)
_SIGNED_SIX_BITS = integers(-32, 31, bias=32)


def _iq(name: str, block_bytes: int, codebook: Codebook) -> Format:
    return Format(name, 256, block_bytes, codec="codebook", codebook=codebook)


FORMATS: dict[str, Format] = {
    fmt.name: fmt
    for fmt in (
        Format("F32", 1, 4, codec="float"),
        Format("F16", 1, 2, codec="float"),
        Format("BF16", 1, 2, codec="float"),
        # -128 is left out: ggml's x86 dot products negate codes.
        Format("Q8_0", 32, 34, Grids(32, SYMMETRIC_INT8, FP16)),
        Format("Q4_0", 32, 18, Grids(32, integers(-8, 7, bias=8), FP16)),
        Format("Q4_1", 32, 20, Grids(32, _FOUR_BITS, FP16, FP16)),
        Format("Q5_0", 32, 22, Grids(32, integers(-16, 15, bias=16), FP16)),
        Format("Q5_1", 32, 24, Grids(32, integers(0, 31), FP16, FP16)),
        Format("Q2_K", 256, 84, Grids(16, integers(0, 3), _FOUR_BITS, _FOUR_BITS, has_block_units=True)),
        Format("Q3_K", 256, 110, Grids(16, integers(-4, 3, bias=4), _SIGNED_SIX_BITS, has_block_units=True)),
        Format("Q4_K", 256, 144, Grids(32, _FOUR_BITS, _SIX_BITS, _SIX_BITS, has_block_units=True)),
        Format("Q5_K", 256, 176, Grids(32, integers(0, 31), _SIX_BITS, _SIX_BITS, has_block_units=True)),
        Format("Q6_K", 256, 210, Grids(16, _SIGNED_SIX_BITS, integers(-128, 127), has_block_units=True)),
        _iq("IQ1_S", 50, Codebook(8, 32, top_scale=7, sign_span=32)),
        _iq("IQ1_M", 56, Codebook(8, 16, top_scale=7)),
        _iq("IQ2_XXS", 66, Codebook(8, 32, 1 / 8, sign_bits=7)),
        _iq("IQ2_XS", 74, Codebook(8, 16, 1 / 8, sign_bits=7)),
        _iq("IQ2_S", 82, Codebook(8, 16, 1 / 8, sign_bits=8)),
        _iq("IQ3_XXS", 98, Codebook(4, 32, 1 / 4, sign_bits=7)),
        _iq("IQ3_S", 110, Codebook(4, 32, sign_bits=8)),
        Format("IQ4_NL", 32, 18, Grids(32, TABLE, FP16)),
        Format("IQ4_XS", 256, 136, Grids(32, TABLE, _SIGNED_SIX_BITS, has_block_units=True)),
        Format("MXFP4", 32, 17, Grids(32, E2M1, E8M0)),
        Format("NVFP4", 64, 36, Grids(16, E2M1, UE4M3), has_tensor_scale=True),
    )
}

GROUP_SIZES = (32, 64, 128)


def _in_groups(size: int) -> list[Format]:
    symmetric = Grids(size, integers(-8, 7, bias=8), EITHER_HALF)
    asymmetric = Grids(size, _FOUR_BITS, EITHER_HALF, _FOUR_BITS, has_zero_points=True)
    return [
        Format(f"INT4_G{size}", size, size // 2 + 2, symmetric),
        Format(f"INT4_ASYM_G{size}", size, size // 2 + 3, asymmetric),
        Format(f"INT8_G{size}", size, size + 2, Grids(size, integers(-128, 127), EITHER_HALF)),
    ]


def _in_rows(name: str, row_scale: RowScale) -> Format:
    return Format(name, 1, 1, codec="row", row_scale=row_scale)


_BY_ROW = (
    _in_rows("INT8", RowScale(SYMMETRIC_INT8, tuple(1 - step / 64 for step in range(8)))),
    # A float grid repeats when it is doubled, and is no finer for being clipped.
    _in_rows("FP8", RowScale(E4M3, tuple(1 + step / 8 for step in range(8)))),
    _in_rows("FP8_BLOCK", RowScale(E4M3, (1,), in_tiles=True)),
)
# What is left to round once a row is divided by its scale, by the grid of its codes.
UNSCALED = {
    codes: Format(name, ROW_RUN, ROW_RUN, Grids(ROW_RUN, codes, integers(1, 1)))
    for name, codes in (("INT8 codes", SYMMETRIC_INT8), ("FP8 codes", E4M3))
}

# The types that ggml lacks, for safetensors. `fields.split_rows` takes their rows apart.
VLLM_FORMATS = {fmt.name: fmt for each in (*map(_in_groups, GROUP_SIZES), _BY_ROW) for fmt in each}
ALL_FORMATS = FORMATS | VLLM_FORMATS

# Between these, a tensor scale, its reciprocal and every decoded weight are normal float32 numbers.
TENSOR_SCALE_RANGE = (2.0**-100, 2.0**116)


def tensor_scale(fmt: Format, amax: float) -> float:
    """Return the float32 multiplier stored in `X.scale`, for a tensor whose largest magnitude is amax.

    It is 1 for a format without a tensor scale, and positive and finite for any finite amax.
    """
    if not fmt.has_tensor_scale:
        return 1.0
    # The largest weight lands on code 4, not 6, which leaves its group room to try larger scales.
    lowest, highest = TENSOR_SCALE_RANGE
    scale = min(max(float(amax) / (4 * UE4M3.high), lowest), highest)
    return float(struct.unpack("f", struct.pack("f", scale))[0])


def input_scale(amax: float) -> float:
    """Return NVFP4's tensor scale for inputs whose largest magnitude in calibration was amax.

    As with weights there is headroom, here for inputs that are larger in use.
    """
    return tensor_scale(FORMATS["NVFP4"], amax or 1.0)


def cache_scale(amax: float) -> float:
    """Return the scale of an FP8 KV cache whose largest magnitude in calibration was amax.

    It leaves room for twice that at least. As a power of two, it is exact in every float type.
    """
    return 2.0 ** max(math.ceil(math.log2(2 * (amax or 1.0) / E4M3.high)), -14)
