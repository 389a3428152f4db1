"""The sweep through one panel on the CPU: round a column, and pass its error to the columns after it."""

import numpy as np
from numpy.typing import NDArray

from quantfleet_kernels.formats import Format
from quantfleet_kernels.grids import bit_pattern, clamp, snap
from quantfleet_kernels.jit import helper, kernel, read_only
from quantfleet_kernels.nearest import aligned_floats, fit_block
from quantfleet_kernels.scales import choose_stored, fit_group, unit_of_offsets
from quantfleet_kernels.search import Floats, Search, Weighting, normalize_importance, plan_search
from quantfleet_kernels.simd import LANES, Vector, load, multiply_add, splat, store, transpose


def sweep(
    values: Floats, carry: Floats, importance: Floats, fmt: Format, tensor_scale: float
) -> tuple[NDArray[np.uint16], Floats]:
    """Return the symbols of values [tiles * LANES, width], and what they decode to. See FeedbackCodec."""
    search = plan_search(fmt, tensor_scale, with_feedback=True)
    rows, width = values.shape
    symbols = np.zeros((rows // LANES, width // fmt.block_size, search.places.total, LANES), np.uint16)
    decoded = np.empty((rows, width), np.float32)
    scratch = aligned_floats(width, LANES), aligned_floats(search.group_size, LANES)
    fits = aligned_floats(4, fmt.block_size // search.group_size, LANES)
    weighting = normalize_importance(importance, fmt)
    sweep_tiles(read_only(values), read_only(carry), weighting, search, *scratch, fits, symbols, decoded)
    return symbols, decoded


@kernel
def sweep_tiles(
    source: Floats,
    carry: Floats,
    weighting: Weighting,
    search: Search,
    values: Floats,
    errors: Floats,
    fits: Floats,
    symbols: NDArray[np.uint16],
    decoded: Floats,
) -> None:
    """values holds LANES rows: decoded weights in the columns already rounded, updated ones in the rest."""
    width, block_size, size = len(values), weighting.columns.shape[1], search.group_size
    for tile in range(symbols.shape[0]):
        for column in range(0, width, LANES):
            transpose(source, (tile * LANES, column), values, (column, 0))
        for block in range(symbols.shape[1]):
            left, fields, weights = block * block_size, symbols[tile, block], weighting.columns[block]
            units = splat(1), splat(1)
            if search.has_block_units:
                ahead = values[left : left + block_size]
                _saturate(ahead, search)
                units = fit_block(ahead, weights, weighting.groups[block], search, fits, fields)
            for group in range(block_size // size):
                start = left + group * size
                own, own_weights = values[start : start + size], weights[group * size : (group + 1) * size]
                _saturate(own, search)
                fit = fit_group(own, own_weights, search)
                scale, offset = choose_stored(own, own_weights, search, fit, units[0], units[1])
                store(fields, search.places.scales + group, bit_pattern(scale, search.scales))
                store(fields, search.places.offsets + group, bit_pattern(offset, search.offsets))
                codes = fields[search.places.codes + group * size :]
                step = scale * units[0]
                origin = offset * unit_of_offsets(step, units[1], search)
                _round_group(values, carry, start, search, step, origin, errors, codes)
                pass_on(values, carry, start, errors)
        for column in range(0, width, LANES):
            transpose(values, (column, 0), decoded, (tile * LANES, column))


@helper
def _saturate(values: Floats, search: Search) -> None:
    for column in range(len(values)):
        store(values, column, clamp(load(values, column), -search.largest_value, search.largest_value))


@helper
def _round_group(
    values: Floats,
    carry: Floats,
    start: int,
    search: Search,
    step: Vector,
    origin: Vector,
    errors: Floats,
    codes: NDArray[np.uint16],
) -> None:
    """Choose a group's codes in turn. errors receives decoded minus wanted."""
    inverse = 1 / step
    for index in range(len(errors)):
        column = start + index
        value = load(values, column)
        code = snap((value - origin) * inverse, search.codes)
        store(codes, index, bit_pattern(code, search.codes))
        rounded = multiply_add(code, step, origin)
        error = rounded - value
        store(values, column, rounded)
        store(errors, index, error)
        for later in range(np.uint32(column + 1), np.uint32(start + len(errors))):
            store(values, later, multiply_add(error, carry[np.uint32(column), later], load(values, later)))


@helper
def pass_on(values: Floats, carry: Floats, start: int, errors: Floats) -> None:
    """Update the columns after a group, four at a time so that the sums do not wait for each other."""
    for column in range(start + len(errors), len(values), 4):
        a, b = load(values, column), load(values, column + 1)
        c, d = load(values, column + 2), load(values, column + 3)
        for index in range(len(errors)):
            error, parts = load(errors, index), carry[np.uint32(start + index)]
            a = multiply_add(error, parts[np.uint32(column)], a)
            b = multiply_add(error, parts[np.uint32(column + 1)], b)
            c = multiply_add(error, parts[np.uint32(column + 2)], c)
            d = multiply_add(error, parts[np.uint32(column + 3)], d)
        store(values, column, a)
        store(values, column + 1, b)
        store(values, column + 2, c)
        store(values, column + 3, d)
