import numpy as np
from numba import njit

from quantfleet_kernels.formats import TABLE, TABLE_POINTS
from quantfleet_kernels.grids import bit_pattern, snap
from quantfleet_kernels.simd import LANES, load, store


@njit
def round_onto(grid, values, points, positions):
    for row in range(len(values)):
        point = snap(load(values, row), grid)
        store(points, row, point)
        store(positions, row, bit_pattern(point, grid))


def test_a_table_gives_the_nearest_point_and_the_lower_of_a_tie():
    table = np.array(TABLE_POINTS, np.float32)
    quarters = np.arange(-256, 256, 0.25, dtype=np.float32)
    extremes = np.resize(np.array([np.inf, -np.inf, 3e38, np.nan], np.float32), LANES)
    values = np.concatenate([quarters, *(np.nextafter(quarters, to) for to in (-999, 999)), extremes])
    values = values.reshape(-1, LANES)
    points, positions = np.empty_like(values), np.empty(values.shape, np.uint16)
    round_onto(TABLE, values, points, positions)
    expected = (values[..., None] > (table[1:] + table[:-1]) / 2).sum(axis=-1)
    np.testing.assert_array_equal(positions, expected)
    np.testing.assert_array_equal(points, table[expected])
