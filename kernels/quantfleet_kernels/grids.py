"""Rounding vectors onto a grid, and spelling grid points as bits. Codes and scales both use these."""

from quantfleet_kernels.formats import Grid
from quantfleet_kernels.jit import helper
from quantfleet_kernels.simd import (
    Vector,
    from_bits,
    magnitude,
    maximum,
    minimum,
    round_even,
    to_bits,
    to_floats,
    to_ints,
    where,
)

_EXPONENT_MASK = 0x7F800000
_MANTISSA_BITS = 23
_ROUNDER = 1.5 * 2.0**_MANTISSA_BITS  # A float32 of this size has no bits left for a fraction.


@helper
def clamp(value: Vector, low: float, high: float) -> Vector:
    return minimum(maximum(value, low), high)


@helper
def spacing(value: Vector, grid: Grid) -> Vector:
    """Return the distance between the grid's points around value."""
    power_of_two = from_bits(to_bits(value) & _EXPONENT_MASK)
    return maximum(power_of_two * grid.relative_spacing, grid.finest_spacing)


@helper
def snap(value: Vector, grid: Grid) -> Vector:
    """Return the nearest point of the grid, ties to even."""
    value = clamp(value, grid.low, grid.high)
    if grid.relative_spacing == 0:
        return round_even(value)
    rounder = spacing(value, grid) * _ROUNDER
    return (value + rounder) - rounder


@helper
def bit_pattern(point: Vector, grid: Grid) -> Vector:
    """Return the integers that stand for points of the grid."""
    if grid.relative_spacing == 0:
        return to_ints(point + grid.bias)
    gap = spacing(point, grid)
    doublings = to_floats(to_bits(gap * (1 / grid.finest_spacing)) >> _MANTISSA_BITS) - 127
    unsigned = magnitude(point) / gap + doublings * (1 / grid.relative_spacing)
    return to_ints(where(point < 0, unsigned + grid.sign_bit, unsigned))
