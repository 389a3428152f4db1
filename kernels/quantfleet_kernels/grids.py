"""Rounding vectors onto a grid, and turning grid points into bits. Codes and scales both use these."""

import numpy as np

from quantfleet_kernels import simd
from quantfleet_kernels.formats import TABLE_POINTS, Grid
from quantfleet_kernels.jit import helper
from quantfleet_kernels.simd import Vector, magnitude, maximum, minimum, round_even, splat, where

_EXPONENT_MASK = 0x7F800000
_MANTISSA_BITS = 23
_ROUNDER = 1.5 * 2.0**_MANTISSA_BITS  # A float32 of this size has no bits left for a fraction.
_POINTS = np.array(TABLE_POINTS, np.float32)
_MIDPOINTS = (_POINTS[:-1] + _POINTS[1:]) / 2


@helper
def clamp(value: Vector, low: float, high: float) -> Vector:
    return minimum(maximum(value, low), high)


@helper
def spacing(value: Vector, grid: Grid) -> Vector:
    """Return the distance between the grid's points around value."""
    power_of_two = simd.from_bits(simd.to_bits(value) & _EXPONENT_MASK)
    return maximum(power_of_two * grid.relative_spacing, grid.finest_spacing)


@helper
def snap(value: Vector, grid: Grid) -> Vector:
    """Return the nearest point of the grid. Ties go to even, or to a table's lower point, as NaN does."""
    if grid.is_table:
        point = splat(_POINTS[0])
        for index in range(len(_MIDPOINTS)):
            point = where(value > _MIDPOINTS[index], _POINTS[index + 1], point)
        return point
    value = clamp(value, grid.low, grid.high)
    if grid.relative_spacing == 0:
        return round_even(value)
    rounder = spacing(value, grid) * _ROUNDER
    return (value + rounder) - rounder


@helper
def bit_pattern(point: Vector, grid: Grid) -> Vector:
    """Return the integers that stand for points of the grid."""
    if grid.is_table:
        position = splat(0)
        for index in range(len(_MIDPOINTS)):
            position = where(point > _MIDPOINTS[index], index + 1, position)
        return simd.to_ints(position)
    if grid.relative_spacing == 0:
        return simd.to_ints(point + grid.bias)
    gap = spacing(point, grid)
    doublings = simd.to_floats(simd.to_bits(gap * (1 / grid.finest_spacing)) >> _MANTISSA_BITS) - 127
    unsigned = magnitude(point) / gap + doublings * (1 / grid.relative_spacing) + grid.bias
    return simd.to_ints(where(point < 0, unsigned + grid.sign_bit, unsigned))
