"""The sweep through one panel: round a column, and pass its error to the columns after it.

Rows are independent, so each program takes LANES of them across the panel. It holds one group in registers
while it rounds it, and then updates the rest of the panel in memory with one product.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantfleet_kernels.cuda import scales
from quantfleet_kernels.cuda.grids import snap
from quantfleet_kernels.cuda.nearest import TILE_WARPS
from quantfleet_kernels.cuda.symbols import LANES, block_fields, empty_symbols, store_groups, store_units
from quantfleet_kernels.formats import Format
from quantfleet_kernels.search import LEAST_SHARE

_LEAST_SHARE = tl.constexpr(LEAST_SHARE)
_UPDATE_COLUMNS = tl.constexpr(64)
_WEIGHTS_PER_WARP = 128  # Four to a thread: one vector load, and little to do between dependent columns.


def sweep(
    values: Tensor, carry: Tensor, importance: Tensor, fmt: Format, tensor_scale: float
) -> tuple[Tensor, Tensor]:
    """Do what FeedbackCodec.round describes, on the device of values and without waiting for it."""
    search, overshoots = scales.search_on(values.device, fmt, tensor_scale, with_feedback=True)
    symbols, panel = empty_symbols(values, fmt), values.clone(memory_format=torch.contiguous_format)
    carry, importance = carry.contiguous(), importance.contiguous()
    grid, width = (len(symbols),), panel.shape[1]
    shared = panel, importance, overshoots, symbols, width
    # Units need a whole block in registers, which takes more threads than the sweep can use.
    stride = fmt.block_size if search.has_block_units else width
    warps = LANES.value * search.group_size // _WEIGHTS_PER_WARP
    with torch.cuda.device_of(values):
        for left in range(0, width, stride):
            if search.has_block_units:
                fit_units[grid](*shared, left // fmt.block_size, search, num_warps=TILE_WARPS)
            groups = left // search.group_size, (left + stride) // search.group_size
            # One stage, so that no load of the panel is issued ahead of the barrier that guards it.
            sweep_groups[grid](*shared, carry, *groups, search, num_warps=warps, num_stages=1)
    return symbols, panel


@triton.jit
def _shares(amounts: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """Do as normalize_importance does, which cannot be called without copying importance to the host."""
    largest = tl.max(amounts, axis, keep_dims=True)
    relative = tl.maximum(amounts / tl.where(largest > 0, largest, 1.0), _LEAST_SHARE)
    return tl.div_rn(relative, tl.sum(relative, axis, keep_dims=True))


@triton.jit(do_not_specialize=["block"])
def fit_units(
    panel: tl.tensor,
    importance: tl.tensor,
    overshoots: tl.tensor,
    symbols: tl.tensor,
    width: tl.tensor,
    block: tl.tensor,
    search: tl.constexpr,
) -> None:
    """Store the units of one block, chosen from its values as they stand."""
    lane = tl.arange(0, LANES)[:, None, None]
    group = tl.arange(0, search.block_size // search.group_size)[None, :, None]
    member = tl.arange(0, search.group_size)[None, None, :]
    column = block * search.block_size + group * search.group_size + member
    row = tl.program_id(0).to(tl.int64) * LANES + lane
    values = scales.saturate(tl.load(panel + row * width + column), search)
    costs = tl.load(importance + tl.broadcast_to(column, values.shape))
    fit = scales.fit_groups(values, _shares(costs, 2), overshoots, search)
    scale_unit, dmin = scales.choose_units(fit, _shares(tl.sum(costs, 2, keep_dims=True), 1), search)
    store_units(block_fields(symbols, lane, block, width, search), scale_unit, dmin, search)


@triton.jit(do_not_specialize=["first_group", "stop_group"])
def sweep_groups(
    panel: tl.tensor,
    importance: tl.tensor,
    overshoots: tl.tensor,
    symbols: tl.tensor,
    width: tl.tensor,
    carry: tl.tensor,
    first_group: tl.tensor,
    stop_group: tl.tensor,
    search: tl.constexpr,
) -> None:
    """panel holds decoded weights in the columns that are rounded already, and updated weights in the rest.

    With block units, the groups are those of one block whose units are already stored.
    """
    size: tl.constexpr = search.group_size
    block_groups: tl.constexpr = search.block_size // size
    lane = tl.arange(0, LANES)[:, None]
    # At the tile's full shape, so that every load has one layout and no sum leaves its warp.
    member = tl.broadcast_to(tl.arange(0, size)[None, :], (LANES, size))
    rows = panel + (tl.program_id(0).to(tl.int64) * LANES + lane) * width
    scale_unit, offset_unit = 1.0, 1.0
    if search.has_block_units:
        header = block_fields(symbols, lane, first_group // block_groups, width, search)
        scale_unit = _load_half(header + search.places.scale_unit * LANES)
        offset_unit = -_load_half(header + search.places.offset_unit * LANES)

    for group in range(first_group, stop_group):
        start = group * size
        values = scales.saturate(tl.load(rows + start + member), search)
        weights = _shares(tl.load(importance + start + member), 1)
        fit = scales.fit_groups(values, weights, overshoots, search)
        scale, offset = scales.choose_stored(values, weights, fit, scale_unit, offset_unit, search)
        step = scale * scale_unit
        origin = offset * scales.unit_of_offsets(step, offset_unit, search)
        own_carry = carry + start * width
        wanted, codes = _round_group(values, step, origin, own_carry + start, width, member, search)
        decoded = codes * step + origin

        fields = block_fields(symbols, lane, group // block_groups, width, search)
        store_groups(fields, group % block_groups, member, (scale, offset, codes), None, search)
        tl.store(rows + start + member, decoded)
        pass_on(rows, decoded - wanted, own_carry, start + size, width)
        tl.debug_barrier()  # The next group is read by other threads than those that updated it.


@triton.jit
def _load_half(symbol: tl.tensor) -> tl.tensor:
    return tl.load(symbol).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _round_group(
    values: tl.tensor,
    step: tl.tensor,
    origin: tl.tensor,
    corner: tl.tensor,
    width: tl.tensor,
    member: tl.tensor,
    search: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return each value as it stood when its turn came, and its code. corner is the group's own carry."""
    inverse = scales.inverse_of(step)
    # Unrolled a little, so that the loads of carry overlap the chain from column to column.
    for index in tl.range(search.group_size, loop_unroll_factor=4):
        parts = tl.load(corner + index * width + member)
        value = tl.sum(tl.where(member == index, values, 0.0), 1, keep_dims=True)
        error = snap((value - origin) * inverse, search.codes) * step + origin - value
        values = tl.where(member > index, error * parts + values, values)
    return values, snap((values - origin) * inverse, search.codes)


@triton.jit
def pass_on(rows: tl.tensor, errors: tl.tensor, carry: tl.tensor, stop: tl.tensor, width: tl.tensor) -> None:
    """Add errors [LANES, size], times the group's rows of carry, to the columns from stop on."""
    sources = carry + tl.arange(0, errors.shape[1])[:, None] * width
    for left in range(stop, width, _UPDATE_COLUMNS):
        column = left + tl.arange(0, _UPDATE_COLUMNS)[None, :]
        later = tl.load(rows + column, column < width, 0.0)
        parts = tl.load(sources + column, column < width, 0.0)
        # Tensor cores would round the operands to ten bits.
        tl.store(rows + column, tl.dot(errors, parts, later, input_precision="ieee"), column < width)
