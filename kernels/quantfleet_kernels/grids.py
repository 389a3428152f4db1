"""Rounding vectors onto a grid, and turning grid points into bits. Codes and scales both use these."""

from quantfleet_kernels import simd
from quantfleet_kernels.formats import TABLE_POINTS, Grid
from quantfleet_kernels.jit import helper
from quantfleet_kernels.simd import Vector, magnitude, maximum, minimum, round_even, where

_EXPONENT_MASK = 0x7F800000
_MANTISSA_BITS = 23
_ROUNDER = 1.5 * 2.0**_MANTISSA_BITS  # A float32 of this size has no bits left for a fraction.
_PAIR_SPACING = 27
_even_point, _odd_point = (simd.table_of_eight(TABLE_POINTS[first::2]) for first in (0, 1))


@helper
def clamp(value: Vector, low: float, high: float) -> Vector:
    return minimum(maximum(value, low), high)


@helper
def spacing(value: Vector, grid: Grid) -> Vector:
    """Return the distance between the grid's points around value."""
    power_of_two = simd.from_bits(simd.to_bits(value) & _EXPONENT_MASK)
    return maximum(power_of_two * grid.relative_spacing, grid.finest_spacing)


@helper
def _nearest_in_table(value: Vector) -> tuple[Vector, Vector]:
    """Return the point and its position. The table is nearly a line, which leaves two to choose from."""
    pair = clamp(value * (1 / _PAIR_SPACING) + 4, 0, 7.25)
    even_pair, odd_pair = simd.to_ints(pair + 0.5), simd.to_ints(pair)
    even, odd = _even_point(even_pair), _odd_point(odd_pair)
    is_upper, lower = value > (even + odd) * 0.5, simd.to_floats(even_pair) + simd.to_floats(odd_pair)
    return where(is_upper, maximum(even, odd), minimum(even, odd)), where(is_upper, lower + 1, lower)


@helper
def snap(value: Vector, grid: Grid) -> Vector:
    """Return the nearest point of the grid. Ties go to even, or to a table's lower point, as NaN does."""
    if grid.is_table:
        return _nearest_in_table(value)[0]
    value = clamp(value, grid.low, grid.high)
    if grid.relative_spacing == 0:
        return round_even(value)
    rounder = spacing(value, grid) * _ROUNDER
    return (value + rounder) - rounder


@helper
def bit_pattern(point: Vector, grid: Grid) -> Vector:
    """Return the integers that stand for points of the grid."""
    if grid.is_table:
        return simd.to_ints(_nearest_in_table(point)[1])
    if grid.relative_spacing == 0:
        return simd.to_ints(point + grid.bias)
    gap = spacing(point, grid)
    doublings = simd.to_floats(simd.to_bits(gap * (1 / grid.finest_spacing)) >> _MANTISSA_BITS) - 127
    unsigned = magnitude(point) / gap + doublings * (1 / grid.relative_spacing) + grid.bias
    return simd.to_ints(where(point < 0, unsigned + grid.sign_bit, unsigned))
