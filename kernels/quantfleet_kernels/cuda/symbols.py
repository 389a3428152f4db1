"""Symbols on the device, in the CPU's layout, so that its packer takes them as they are."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantfleet_kernels import simd
from quantfleet_kernels.cuda.grids import bit_pattern
from quantfleet_kernels.formats import Format
from quantfleet_kernels.ggml_layout import symbol_map

LANES = tl.constexpr(simd.LANES)


def empty_symbols(weight: Tensor, fmt: Format) -> Tensor:
    """Return room for the symbols of weight [rows, columns], as int16 on its device."""
    rows, columns = weight.shape
    shape = (triton.cdiv(rows, simd.LANES), columns // fmt.block_size, symbol_map(fmt).total, simd.LANES)
    return torch.empty(shape, dtype=torch.int16, device=weight.device)


@triton.jit
def block_fields(
    symbols: tl.tensor, lane: tl.tensor, block: tl.tensor, columns: tl.tensor, search: tl.constexpr
) -> tl.tensor:
    """Point at a block's first symbol, in the tile of rows that the grid's first axis names."""
    earlier_blocks = tl.program_id(0).to(tl.int64) * (columns // search.block_size) + block
    return symbols + earlier_blocks * (search.places.total * LANES) + lane


@triton.jit
def store_units(fields: tl.tensor, scale_unit: tl.tensor, dmin: tl.tensor, search: tl.constexpr) -> None:
    tl.store(fields + search.places.scale_unit * LANES, bit_pattern(scale_unit, search.units))
    tl.store(fields + search.places.offset_unit * LANES, bit_pattern(dmin, search.units))


@triton.jit
def store_groups(
    fields: tl.tensor,
    group: tl.tensor,
    member: tl.tensor,
    points: tl.tuple,
    mask: tl.tensor | None,
    search: tl.constexpr,
) -> None:
    """Store the scales, offsets and codes in points. group counts from the start of the block."""
    scale, offset, codes = points
    tl.store(fields + (search.places.scales + group) * LANES, bit_pattern(scale, search.scales), mask)
    if search.has_offsets:
        tl.store(fields + (search.places.offsets + group) * LANES, bit_pattern(offset, search.offsets), mask)
    place = search.places.codes + group * search.group_size + member
    tl.store(fields + place * LANES, bit_pattern(codes, search.codes), mask)
