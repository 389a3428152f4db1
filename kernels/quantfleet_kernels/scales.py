"""The scale search for one group, in 16 rows at once.

values: float32 [group_size, LANES]. weights: float32 [group_size], positive and summing to one.
A step is never zero, so dividing by it needs no guard and no group is erased. The exception is a table,
which has no code for zero: there a stored scale of zero is the only way to store a group of zeros.
"""

import numpy as np

from quantfleet_kernels.formats import FP16, Grid
from quantfleet_kernels.grids import clamp, snap, spacing
from quantfleet_kernels.jit import helper
from quantfleet_kernels.search import Floats, Search
from quantfleet_kernels.simd import Vector, load, magnitude, maximum, minimum, multiply_add, splat, where

_SMALLEST_STEP = 2.0**-30  # Smaller than any stored step, yet its square is a normal float32.
_SMALLEST_VARIANCE = 1e-6
_TABLE_SPACING = 16
_UNIT_TRIALS = 6
_UNIT_STRIDE = 0.6  # Each trial enlarges the unit, so that the largest stored scale falls by this much.


@helper
def residual_moments(
    values: Floats, weights: Floats, codes: Grid, step: Vector, offset: Vector
) -> tuple[Vector, Vector, Vector]:
    """Return the weighted means of r, r * r and r * t, for t = (value - offset) / step and r = t - code.

    Sums of residuals stay accurate in float32, where differences of sums of values would cancel.
    """
    inverse = 1 / step
    mean_r = mean_rr = mean_rt = splat(0)
    for column in range(len(weights)):
        t = (load(values, column) - offset) * inverse
        r = t - snap(t, codes)
        weighted = r * weights[column]
        mean_r = mean_r + weighted
        mean_rr = multiply_add(weighted, r, mean_rr)
        mean_rt = multiply_add(weighted, t, mean_rt)
    return mean_r, mean_rr, mean_rt


@helper
def extremes(tile: Floats) -> tuple[Vector, Vector]:
    lowest = highest = load(tile, 0)
    for row in range(1, len(tile)):
        lowest, highest = minimum(lowest, load(tile, row)), maximum(highest, load(tile, row))
    return lowest, highest


@helper
def _anchors(tile: Floats, grid: Grid) -> tuple[Vector, float]:
    """Return each row's value of largest magnitude, and the end of the grid that should stand for it."""
    lowest, highest = extremes(tile)
    if -grid.low > grid.high:  # A negative step lets either sign use the longer side.
        return where(highest + lowest > 0, 0 - highest, 0 - lowest), -grid.low
    return maximum(highest, 0 - lowest), grid.high


@helper
def _away_from_zero(value: Vector, smallest: float) -> Vector:
    return where(value < 0, minimum(value, -smallest), maximum(value, smallest))


@helper
def _mean_and_variance(values: Floats, weights: Floats, centred: bool) -> tuple[Vector, Vector]:
    mean = variance = splat(0)
    if centred:
        for column in range(len(weights)):
            mean = multiply_add(load(values, column), weights[column], mean)
    for column in range(len(weights)):
        deviation = load(values, column) - mean
        variance = multiply_add(deviation * weights[column], deviation, variance)
    return mean, variance


@helper
def fit_group(values: Floats, weights: Floats, search: Search) -> tuple[Vector, Vector, Vector]:
    """Return the best step, offset and weighted mean code, as if scales were stored exactly.

    Each trial rounds the values, then refits its step and offset to those codes by least squares. The last
    trial starts from the best of the others.
    """
    highest_offset = 0.0 if search.has_block_units or search.has_zero_points else np.inf
    if search.has_offsets:
        lowest, highest = extremes(values)
        origin = minimum(lowest, highest_offset)
        if search.has_zero_points:
            highest = maximum(highest, 0)
        span, reach = highest - origin, search.codes.high
    else:
        origin = splat(0)
        span, reach = _anchors(values, search.codes)
    span = _away_from_zero(span, _SMALLEST_STEP * reach)
    best_step, best_offset, best_mean_code = span / reach, origin, splat(0)
    if len(search.overshoots) == 0:
        return best_step, best_offset, best_mean_code

    mean, variance = _mean_and_variance(values, weights, search.has_offsets)
    # A refit moves the far end by one code at most, which bounds the clipping of unimportant columns.
    largest_stretch = (_TABLE_SPACING if search.codes.is_table else 1) / reach
    least_error = splat(np.inf)
    for trial in range(len(search.overshoots) + 1):
        step, offset = best_step, best_offset
        if trial < len(search.overshoots):
            near, far = search.overshoots[trial, 0], search.overshoots[trial, 1]
            step = span * (1 / (reach + near + far))
            offset = multiply_add(step, near, origin)
        mean_r, mean_rr, mean_rt = residual_moments(values, weights, search.codes, step, offset)
        if not search.has_offsets:
            mean_r = splat(0)

        inverse = 1 / step
        mean_t = (mean - offset) * inverse
        mean_code = mean_t - mean_r
        var_r = mean_rr - mean_r * mean_r
        cov_r_code = mean_rt - mean_r * mean_t - var_r
        var_code = maximum(variance * inverse * inverse - 2 * cov_r_code - var_r, _SMALLEST_VARIANCE)
        stretch = clamp(cov_r_code / var_code, -largest_stretch, largest_stretch)
        step_refit = multiply_add(step, stretch, step)
        offset_refit = mean - step_refit * mean_code
        excess = maximum(offset_refit - highest_offset, 0)
        error = (var_r + stretch * (stretch * var_code - 2 * cov_r_code)) * step * step + excess * excess

        better = error < least_error
        least_error = minimum(error, least_error)
        best_step = where(better, step_refit, best_step)
        best_offset = where(better, offset_refit - excess, best_offset)
        best_mean_code = where(better, mean_code, best_mean_code)
    return best_step, best_offset, best_mean_code


@helper
def offset_for(step: Vector, fit: tuple[Vector, Vector, Vector]) -> Vector:
    """Return the offset that keeps a fit's weighted mean in place when its step is changed."""
    fitted_step, fitted_offset, mean_code = fit
    return multiply_add(fitted_step - step, mean_code, fitted_offset)


@helper
def choose_unit(wanted: Floats, shares: Floats, grid: Grid) -> Vector:
    """Return the fp16 unit whose multiples on the grid come nearest to a block's steps or offsets.

    wanted: float32 [groups, LANES]. shares: float32 [groups], each group's part of the block's importance.
    """
    span, reach = _anchors(wanted, grid)
    sign = where(span < 0, -1, 1)
    # Rounding a subnormal unit down could clip the largest group by a third.
    size = magnitude(span) / reach
    size = maximum(snap(multiply_add(spacing(size, FP16), 0.5, size), FP16), FP16.finest_spacing)
    best_unit, least_error, zero = size * sign, splat(np.inf), splat(0)
    for trial in range(_UNIT_TRIALS):
        unit = size * sign * (1 + trial * _UNIT_STRIDE / reach)
        overlap = energy = zero
        for group in range(len(shares)):
            multiple = snap(load(wanted, group) / unit, grid)
            overlap = multiply_add(multiple * shares[group], load(wanted, group), overlap)
            energy = multiply_add(multiple * shares[group], multiple, energy)
        refit = maximum(magnitude(overlap) / maximum(energy, _SMALLEST_STEP), size * (1 - 0.5 / reach))
        unit = snap(refit, FP16) * sign
        error = residual_moments(wanted, shares, grid, unit, zero)[1] * unit * unit
        best_unit = where(error < least_error, unit, best_unit)
        least_error = minimum(error, least_error)
    return best_unit


@helper
def unit_of_offsets(step: Vector, offset_unit: Vector, search: Search) -> Vector:
    return 0 - step if search.has_zero_points else offset_unit


@helper
def _stride(scale: Vector, search: Search) -> Vector:
    return maximum(spacing(scale, search.scales), magnitude(scale) * search.stored_stride)


@helper
def choose_stored(
    values: Floats,
    weights: Floats,
    search: Search,
    fit: tuple[Vector, Vector, Vector],
    scale_unit: Vector,
    offset_unit: Vector,
) -> tuple[Vector, Vector]:
    """Return the storable scale and offset near a fit with the least error, as points of their grids.

    The group decodes as scale_unit * scale * code + unit_of_offsets * offset.
    """
    wanted = fit[0] / scale_unit
    sign = where(wanted < 0, -1, 1)
    size = magnitude(wanted)
    size = maximum(size - _stride(size, search) * search.stored_below, search.smallest_scale)

    best_scale, best_offset, least_error = splat(search.smallest_scale), splat(0), splat(np.inf)
    if search.codes.is_table:
        best_scale, least_error = splat(0), _mean_and_variance(values, weights, False)[1]
    for _ in range(search.stored_trials):
        scale = snap(size * sign, search.scales)
        size = magnitude(scale) + _stride(scale, search)
        step = scale * scale_unit
        offset, unit = splat(0), unit_of_offsets(step, offset_unit, search)
        if search.has_offsets:
            offset = snap(offset_for(step, fit) / unit, search.offsets)
        if search.stored_trials == 1 and not search.codes.is_table:
            return scale, offset
        error = residual_moments(values, weights, search.codes, step, offset * unit)[1] * step * step
        better = error < least_error
        least_error = minimum(error, least_error)
        best_scale, best_offset = where(better, scale, best_scale), where(better, offset, best_offset)
    return best_scale, best_offset
