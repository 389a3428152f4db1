"""The solver without error feedback: search each group's scale, then take the nearest codes."""

import numpy as np
from numpy.typing import NDArray

from quantfleet_kernels.formats import FP16, Format
from quantfleet_kernels.grids import bit_pattern, clamp, snap
from quantfleet_kernels.jit import helper, kernel, read_only
from quantfleet_kernels.scales import choose_stored, choose_unit, fit_group, offset_for, unit_of_offsets
from quantfleet_kernels.search import Floats, Search, Weighting, plan_search
from quantfleet_kernels.simd import LANES, Vector, load, maximum, splat, store, transpose


def solve(weight: Floats, fmt: Format, weighting: Weighting, tensor_scale: float) -> NDArray[np.uint16]:
    """Return the symbols of weight [rows, columns]. The last tile is padded with rows of zeros."""
    if spare := -len(weight) % LANES:
        weight = np.pad(weight, ((0, spare), (0, 0)))
    search = plan_search(fmt, tensor_scale)
    rows, columns = weight.shape
    symbols = np.empty((rows // LANES, columns // fmt.block_size, search.places.total, LANES), np.uint16)
    values = aligned_floats(fmt.block_size, LANES)
    fits = aligned_floats(4, fmt.block_size // search.group_size, LANES)
    solve_tiles(read_only(weight), weighting, 1 / tensor_scale, search, values, fits, symbols)
    if values[0].any():
        raise ValueError(f"weight holds NaN or infinity, which {fmt.name} cannot store.")
    return symbols


def aligned_floats(*shape: int) -> Floats:
    """Return scratch space in which no vector straddles two cache lines."""
    size = int(np.prod(shape))
    buffer = np.empty(size + LANES, np.float32)
    start = -buffer.ctypes.data // buffer.itemsize % LANES
    return buffer[start : start + size].reshape(shape)


@kernel
def solve_tiles(
    weight: Floats,
    weighting: Weighting,
    multiplier: float,
    search: Search,
    values: Floats,
    fits: Floats,
    symbols: NDArray[np.uint16],
) -> None:
    """Leaves values[0] zero if every weight is finite, which saves the caller a pass over them."""
    block_size, zero_if_finite = len(values), splat(0)
    for tile in range(symbols.shape[0]):
        for block in range(symbols.shape[1]):
            left = block * block_size
            for column in range(0, block_size, LANES):
                transpose(weight, (tile * LANES, left + column), values, (column, 0))
            for column in range(block_size):
                value = load(values, column)
                zero_if_finite = zero_if_finite + value * 0
                store(values, column, clamp(value * multiplier, -search.largest_value, search.largest_value))
            weights, shares = weighting.columns[block], weighting.groups[block]
            _solve_block(values, weights, shares, search, fits, symbols[tile, block])
    store(values, 0, zero_if_finite)


@helper
def fit_block(
    values: Floats, weights: Floats, shares: Floats, search: Search, fits: Floats, symbols: NDArray[np.uint16]
) -> tuple[Vector, Vector]:
    """Fit every group into fits, then store the block's units. Return what multiplies scales and offsets."""
    # depths are the negated offsets, which formats with block units store.
    steps, offsets, mean_codes, depths = fits[0], fits[1], fits[2], fits[3]
    for group in range(len(steps)):
        start, stop = group * search.group_size, (group + 1) * search.group_size
        step, offset, mean_code = fit_group(values[start:stop], weights[start:stop], search)
        store(steps, group, step)
        store(offsets, group, offset)
        store(mean_codes, group, mean_code)

    scale_unit = offset_unit = splat(1)
    if search.has_block_units:
        scale_unit, dmin = choose_unit(steps, shares, search.scales), splat(1)
        if search.has_offsets:
            for group in range(len(steps)):
                step = snap(load(steps, group) / scale_unit, search.scales) * scale_unit
                fit = load(steps, group), load(offsets, group), load(mean_codes, group)
                store(depths, group, maximum(0 - offset_for(step, fit), 0))
            dmin = choose_unit(depths, shares, search.offsets)
        offset_unit = 0 - dmin
        store(symbols, search.places.scale_unit, bit_pattern(scale_unit, FP16))
        store(symbols, search.places.offset_unit, bit_pattern(dmin, FP16))
    return scale_unit, offset_unit


@helper
def _solve_block(
    values: Floats, weights: Floats, shares: Floats, search: Search, fits: Floats, symbols: NDArray[np.uint16]
) -> None:
    scale_unit, offset_unit = fit_block(values, weights, shares, search, fits, symbols)
    steps, offsets, mean_codes = fits[0], fits[1], fits[2]
    for group in range(len(steps)):
        start, stop = group * search.group_size, (group + 1) * search.group_size
        fit = load(steps, group), load(offsets, group), load(mean_codes, group)
        own, own_weights = values[start:stop], weights[start:stop]
        scale, offset = choose_stored(own, own_weights, search, fit, scale_unit, offset_unit)
        store(symbols, search.places.scales + group, bit_pattern(scale, search.scales))
        store(symbols, search.places.offsets + group, bit_pattern(offset, search.offsets))
        step = scale * scale_unit
        inverse, origin = 1 / step, offset * unit_of_offsets(step, offset_unit, search)
        for column in range(start, stop):
            code = snap((load(values, column) - origin) * inverse, search.codes)
            store(symbols, search.places.codes + column, bit_pattern(code, search.codes))
