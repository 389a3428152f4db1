"""The scale search, for many groups at once. The CPU's module of this name explains the method.

values and weights hold one group along their last axis; a result has that axis at length one, so that it
broadcasts back. Trials use the GPU's fast division, and what decides a stored field uses the exact one.
"""

from dataclasses import make_dataclass
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantfleet_kernels import scales
from quantfleet_kernels.cuda.grids import snap, spacing
from quantfleet_kernels.formats import FP16, Format, Grid
from quantfleet_kernels.search import Search, plan_search

_SMALLEST_STEP = tl.constexpr(scales._SMALLEST_STEP)
_SMALLEST_VARIANCE = tl.constexpr(scales._SMALLEST_VARIANCE)
_TABLE_SPACING = tl.constexpr(scales._TABLE_SPACING)
_UNIT_TRIALS = tl.constexpr(scales._UNIT_TRIALS)
_UNIT_STRIDE = tl.constexpr(scales._UNIT_STRIDE)
_INFINITY = tl.constexpr(float("inf"))

# All that a kernel knows of a format. Triton keys its cache on this object's repr.
_FIELDS = ["block_size", "units", "fit_trials", *(name for name in Search._fields if name != "overshoots")]
Constants = make_dataclass("Constants", _FIELDS, frozen=True)


def search_on(
    device: torch.device, fmt: Format, tensor_scale: float, *, with_feedback: bool = False
) -> tuple[Any, Tensor]:
    """Return the Constants, and the overshoots as float32 [fit_trials + 1, 2]."""
    fields = plan_search(fmt, tensor_scale, with_feedback=with_feedback)._asdict()
    overshoots = fields.pop("overshoots")
    constants = Constants(block_size=fmt.block_size, units=FP16, fit_trials=len(overshoots), **fields)
    # The last trial starts from the best of the others, and ignores the row that it loads.
    return constants, _upload(device, (*overshoots.ravel().tolist(), 0.0, 0.0))


@cache  # A copy to the device waits for its queue to drain, so the sweep cannot afford one per panel.
def _upload(device: torch.device, numbers: tuple[float, ...]) -> Tensor:
    return torch.tensor(numbers, dtype=torch.float32, device=device).view(-1, 2)


@triton.jit
def saturate(values: tl.tensor, search: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(values, -search.largest_value), search.largest_value)


@triton.jit
def inverse_of(step: tl.tensor) -> tl.tensor:
    """Return 1 / step. A step of zero, which only a table has, decodes to zero whatever the code."""
    return tl.div_rn(1.0, tl.where(step == 0, 1.0, step))


@triton.constexpr_function
def _reach(grid: Grid) -> float:
    return max(-grid.low, grid.high)


@triton.jit
def _span(values: tl.tensor, grid: tl.constexpr, axis: tl.constexpr) -> tl.tensor:
    """Return the extreme that should land on the grid's longer side, signed as its step will be."""
    if -grid.low > grid.high:
        lowest, highest = tl.min(values, axis, keep_dims=True), tl.max(values, axis, keep_dims=True)
        span = tl.where(highest + lowest > 0, -highest, -lowest)
    else:
        span = tl.max(tl.abs(values), axis, keep_dims=True)
    return span


@triton.jit
def fit_groups(
    values: tl.tensor, weights: tl.tensor, overshoots: tl.tensor, search: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the best step, offset and weighted mean code, as if scales were stored exactly."""
    reach: tl.constexpr = _reach(search.codes)
    if search.has_offsets:
        origin = tl.min(values, -1, keep_dims=True)
        if search.has_block_units or search.has_zero_points:
            origin = tl.minimum(origin, 0.0)
        highest = tl.max(values, -1, keep_dims=True)
        if search.has_zero_points:
            highest = tl.maximum(highest, 0.0)
        span = highest - origin
    else:
        span = _span(values, search.codes, -1)
        origin = tl.full(span.shape, 0.0, tl.float32)
    smallest_span: tl.constexpr = _SMALLEST_STEP * reach
    span = tl.where(span < 0, tl.minimum(span, -smallest_span), tl.maximum(span, smallest_span))
    zero = tl.full(span.shape, 0.0, tl.float32)
    best_step, best_offset, best_mean_code = tl.div_rn(span, reach), origin, zero

    if search.fit_trials > 0:
        mean = zero
        if search.has_offsets:
            mean = tl.sum(values * weights, -1, keep_dims=True)
        variance = tl.sum((values - mean) * weights * (values - mean), -1, keep_dims=True)
        largest_stretch: tl.constexpr = (_TABLE_SPACING if search.codes.is_table else 1) / reach
        least_error = zero + _INFINITY
        for trial in range(search.fit_trials + 1):
            near, far = tl.load(overshoots + 2 * trial), tl.load(overshoots + 2 * trial + 1)
            step = tl.where(trial < search.fit_trials, span * (1 / (near + reach + far)), best_step)
            inverse = 1 / step
            if search.has_offsets:
                offset = tl.where(trial < search.fit_trials, step * near + origin, best_offset)
                t = (values - offset) * inverse
            else:
                t = values * inverse
            r = t - snap(t, search.codes)
            weighted = r * weights
            var_r = tl.sum(weighted * r, -1, keep_dims=True)
            mean_rt = tl.sum(weighted * t, -1, keep_dims=True)
            if search.has_offsets:
                mean_r, mean_t = tl.sum(weighted, -1, keep_dims=True), (mean - offset) * inverse
                var_r -= mean_r * mean_r
                mean_rt -= mean_r * mean_t

            cov_r_code = mean_rt - var_r
            var_code = tl.maximum(variance * inverse * inverse - 2 * cov_r_code - var_r, _SMALLEST_VARIANCE)
            stretch = tl.minimum(tl.maximum(cov_r_code / var_code, -largest_stretch), largest_stretch)
            step_refit = step * stretch + step
            error = (var_r + stretch * (stretch * var_code - 2 * cov_r_code)) * step * step
            if search.has_offsets:
                mean_code = mean_t - mean_r
                offset_refit = mean - step_refit * mean_code
                if search.has_block_units or search.has_zero_points:  # These store no positive offset.
                    excess = tl.maximum(offset_refit, 0.0)
                    error += excess * excess
                    offset_refit -= excess
                best_offset = tl.where(error < least_error, offset_refit, best_offset)
                best_mean_code = tl.where(error < least_error, mean_code, best_mean_code)
            best_step = tl.where(error < least_error, step_refit, best_step)
            least_error = tl.minimum(error, least_error)
    return best_step, best_offset, best_mean_code


@triton.jit
def _offset_for(step: tl.tensor, fit: tl.tuple) -> tl.tensor:
    """Return the offset that keeps a fit's weighted mean in place when its step is changed."""
    fitted_step, fitted_offset, mean_code = fit
    return (fitted_step - step) * mean_code + fitted_offset


@triton.jit
def _choose_unit(wanted: tl.tensor, shares: tl.tensor, grid: tl.constexpr, units: tl.constexpr) -> tl.tensor:
    """Return the unit whose multiples on the grid come nearest to wanted [rows, groups, 1]."""
    reach: tl.constexpr = _reach(grid)
    span = _span(wanted, grid, 1)
    sign = tl.where(span < 0, -1.0, 1.0)
    size = tl.div_rn(tl.abs(span), reach)
    size = tl.maximum(snap(spacing(size, units) * 0.5 + size, units), units.finest_spacing)
    best_unit, least_error = size * sign, tl.full(size.shape, _INFINITY, tl.float32)
    for trial in range(_UNIT_TRIALS):
        multiple = snap(wanted / (size * sign * (1 + trial * (_UNIT_STRIDE / reach))), grid)
        overlap = tl.sum(multiple * shares * wanted, 1, keep_dims=True)
        energy = tl.sum(multiple * shares * multiple, 1, keep_dims=True)
        refit = tl.maximum(tl.abs(overlap) / tl.maximum(energy, _SMALLEST_STEP), size * (1 - 0.5 / reach))
        unit = snap(refit, units) * sign
        t = wanted * (1 / unit)
        r = t - snap(t, grid)
        error = tl.sum(r * shares * r, 1, keep_dims=True) * unit * unit
        best_unit = tl.where(error < least_error, unit, best_unit)
        least_error = tl.minimum(error, least_error)
    return best_unit


@triton.jit
def choose_units(fit: tl.tuple, shares: tl.tensor, search: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return a block's d and dmin, [rows, 1, 1], from its groups' fits and shares of the importance."""
    scale_unit = _choose_unit(fit[0], shares, search.scales, search.units)
    dmin = tl.full(scale_unit.shape, 1.0, tl.float32)
    if search.has_offsets:
        step = snap(tl.div_rn(fit[0], scale_unit), search.scales) * scale_unit
        dmin = _choose_unit(tl.maximum(-_offset_for(step, fit), 0.0), shares, search.offsets, search.units)
    return scale_unit, dmin


@triton.jit
def unit_of_offsets(step: tl.tensor, offset_unit: tl.tensor, search: tl.constexpr) -> tl.tensor:
    if search.has_zero_points:
        offset_unit = -step
    return offset_unit


@triton.jit
def _stride(scale: tl.tensor, search: tl.constexpr) -> tl.tensor:
    return tl.maximum(spacing(scale, search.scales), tl.abs(scale) * search.stored_stride)


@triton.jit
def choose_stored(
    values: tl.tensor,
    weights: tl.tensor,
    fit: tl.tuple,
    scale_unit: tl.tensor,
    offset_unit: tl.tensor,
    search: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the storable scale and offset near a fit with the least error, as points of their grids."""
    wanted = tl.div_rn(fit[0], scale_unit)
    sign = tl.where(wanted < 0, -1.0, 1.0)
    size = tl.abs(wanted)
    size = tl.maximum(size - _stride(size, search) * search.stored_below, search.smallest_scale)

    zero = tl.full(size.shape, 0.0, tl.float32)
    best_scale, best_offset, least_error = zero + search.smallest_scale, zero, zero + _INFINITY
    if search.codes.is_table:
        best_scale, least_error = zero, tl.sum(values * weights * values, -1, keep_dims=True)
    for _ in range(search.stored_trials):
        scale = snap(size * sign, search.scales)
        size = tl.abs(scale) + _stride(scale, search)
        step, offset, shifted = scale * scale_unit, zero, values
        if search.has_offsets:
            unit = unit_of_offsets(step, offset_unit, search)
            offset = snap(tl.div_rn(_offset_for(step, fit), unit), search.offsets)
            shifted = values - offset * unit
        if search.stored_trials == 1 and not search.codes.is_table:
            best_scale, best_offset = scale, offset
        else:
            t = shifted * (1 / step)
            r = t - snap(t, search.codes)
            error = tl.sum(r * weights * r, -1, keep_dims=True) * step * step
            best_scale = tl.where(error < least_error, scale, best_scale)
            best_offset = tl.where(error < least_error, offset, best_offset)
            least_error = tl.minimum(error, least_error)
    return best_scale, best_offset
