"""The solver without error feedback: search each group's scale, then take the nearest codes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantfleet_kernels.cuda import scales
from quantfleet_kernels.cuda.grids import snap
from quantfleet_kernels.cuda.symbols import LANES, block_fields, empty_symbols, store_groups, store_units
from quantfleet_kernels.formats import Format
from quantfleet_kernels.search import Weighting

_TILE_COLUMNS = 256  # A whole number of any format's blocks, and exactly one of those that have units.
TILE_WARPS = 16  # Leaves each thread 8 weights, which stay in registers through every trial.


def solve(weight: Tensor, fmt: Format, weighting: Weighting, tensor_scale: float) -> Tensor:
    """Return the symbols of weight [rows, columns], on its device. The last tile is padded with zeros."""
    if not torch.stack(weight.aminmax()).isfinite().all():
        raise ValueError(f"weight holds NaN or infinity, which {fmt.name} cannot store.")
    rows, columns = weight.shape
    search, overshoots = scales.search_on(weight.device, fmt, tensor_scale)
    symbols = empty_symbols(weight, fmt)
    weights, shares = (torch.tensor(array, device=weight.device) for array in weighting)
    arrays = weight.contiguous(), weights, shares, overshoots, symbols
    grid, groups = (len(symbols), triton.cdiv(columns, _TILE_COLUMNS)), _TILE_COLUMNS // search.group_size
    with torch.cuda.device_of(weight):
        solve_tiles[grid](*arrays, rows, columns, 1 / tensor_scale, search, groups, num_warps=TILE_WARPS)
    return symbols


@triton.jit(do_not_specialize=["rows"])
def solve_tiles(
    weight: tl.tensor,
    column_weights: tl.tensor,
    group_shares: tl.tensor,
    overshoots: tl.tensor,
    symbols: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    multiplier: tl.tensor,
    search: tl.constexpr,
    tile_groups: tl.constexpr,
) -> None:
    """Solve a tile [LANES, tile_groups, group_size] in each program."""
    block_groups: tl.constexpr = search.block_size // search.group_size
    lane = tl.arange(0, LANES)[:, None, None]
    group = tl.program_id(1) * tile_groups + tl.arange(0, tile_groups)[None, :, None]
    member = tl.arange(0, search.group_size)[None, None, :]
    row, column = tl.program_id(0).to(tl.int64) * LANES + lane, group * search.group_size + member
    inside = group * search.group_size < columns

    values = tl.load(weight + row * columns + column, inside & (row < rows), 0.0) * multiplier
    values = scales.saturate(values, search)
    # Loading at the tile's full shape gives both one layout, with few threads to a group and so short sums.
    weights = tl.load(column_weights + tl.broadcast_to(column, values.shape), inside, 0.0)
    fit = scales.fit_groups(values, weights, overshoots, search)

    scale_unit, offset_unit = 1.0, 1.0
    if search.has_block_units:
        tl.static_assert(tile_groups == block_groups)
        scale_unit, dmin = scales.choose_units(fit, tl.load(group_shares + group), search)
        offset_unit = -dmin
        store_units(block_fields(symbols, lane, tl.program_id(1), columns, search), scale_unit, dmin, search)

    scale, offset = scales.choose_stored(values, weights, fit, scale_unit, offset_unit, search)
    step = scale * scale_unit
    origin = offset * scales.unit_of_offsets(step, offset_unit, search)
    codes = snap((values - origin) * scales.inverse_of(step), search.codes)
    fields = block_fields(symbols, lane, group // block_groups, columns, search)
    store_groups(fields, group % block_groups, member, (scale, offset, codes), inside, search)
