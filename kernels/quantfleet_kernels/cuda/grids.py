"""Rounding tensors onto a grid, and turning grid points into bits.

Nothing here divides, because a GPU's `/` is approximate. Every product is exact, so fusing it into a
multiply-add changes nothing, and no step needs subnormal numbers.
"""

import triton
import triton.language as tl

from quantfleet_kernels.formats import TABLE_POINTS

_EXPONENT_MASK = tl.constexpr(0x7F800000)
_MANTISSA_BITS = tl.constexpr(23)
_EXPONENT_BIAS = tl.constexpr(127)
_ROUNDER = tl.constexpr(1.5 * 2.0**23)  # A float32 of this size has no bits left for a fraction.
_POINTS = tl.constexpr(tuple(float(point) for point in TABLE_POINTS))
_POINT_COUNT = tl.constexpr(len(TABLE_POINTS))


@triton.jit
def spacing(value: tl.tensor, grid: tl.constexpr) -> tl.tensor:
    """Return the distance between the grid's points around value."""
    power_of_two = (value.to(tl.int32, bitcast=True) & _EXPONENT_MASK).to(tl.float32, bitcast=True)
    return tl.maximum(power_of_two * grid.relative_spacing, grid.finest_spacing)


@triton.jit
def snap(value: tl.tensor, grid: tl.constexpr) -> tl.tensor:
    """Return the nearest point of the grid. Ties go to even, or to a table's lower point."""
    if grid.is_table:
        point = tl.full(value.shape, _POINTS[0], tl.float32)
        for index in tl.static_range(1, _POINT_COUNT):
            point = tl.where(value > (_POINTS[index - 1] + _POINTS[index]) / 2, _POINTS[index], point)
    else:
        rounder = _ROUNDER
        point = tl.minimum(tl.maximum(value, grid.low), grid.high)
        if grid.relative_spacing != 0:
            rounder = spacing(point, grid) * _ROUNDER
        point = (point + rounder) - rounder
    return point


@triton.jit
def bit_pattern(point: tl.tensor, grid: tl.constexpr) -> tl.tensor:
    """Return the 16 bits that stand for each point of the grid."""
    if grid.is_table:
        pattern = tl.full(point.shape, 0.0, tl.float32)
        for index in tl.static_range(1, _POINT_COUNT):
            pattern = tl.where(point >= _POINTS[index], index, pattern)
    elif grid.relative_spacing == 0:
        pattern = point + grid.bias
    else:
        gap = spacing(point, grid)
        exponent = gap.to(tl.int32, bitcast=True) >> _MANTISSA_BITS
        inverse_gap = ((-exponent + 2 * _EXPONENT_BIAS) << _MANTISSA_BITS).to(tl.float32, bitcast=True)
        ratio = gap * (1 / grid.finest_spacing)
        doublings = (ratio.to(tl.int32, bitcast=True) >> _MANTISSA_BITS) - _EXPONENT_BIAS
        pattern = tl.abs(point) * inverse_gap + doublings * (1 / grid.relative_spacing) + grid.bias
        pattern = tl.where(point < 0, pattern + grid.sign_bit, pattern)
    return pattern.to(tl.int32).to(tl.int16)
