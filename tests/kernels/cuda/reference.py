"""A decoder that shares nothing with the kernels but the layouts, and gives NaN for what is off the grid."""

import numpy as np

from quantfleet_kernels.encode import codec_for
from quantfleet_kernels.formats import FP16, TABLE_POINTS, Grid
from quantfleet_kernels.ggml_layout import LAYOUTS, symbol_map


def _points(patterns, grid):
    """Return what bit patterns stand for, and NaN for any that is off the grid."""
    if grid.is_table:
        return np.array(TABLE_POINTS, np.float64)[patterns]
    if grid.relative_spacing == 0:
        points = np.where(patterns > grid.high + grid.bias, patterns - 256, patterns) - grid.bias
    else:
        negative = (patterns & int(grid.sign_bit)) > 0
        count = patterns - negative * grid.sign_bit - grid.bias
        doublings = np.maximum(np.floor(count * grid.relative_spacing) - 1, 0)
        size = (count - doublings / grid.relative_spacing) * grid.finest_spacing * 2**doublings
        points = np.where(negative, -size, size)
    return np.where((grid.low <= points) & (points <= grid.high), points, np.nan)


def decode(packed, fmt):
    """Return the weights [rows, columns] that ggml's rows stand for, before any tensor scale."""
    if fmt.row_scale:
        return codec_for(fmt, packed.shape[1] - 2).decode(packed)
    grids, at = fmt.grids, symbol_map(fmt)
    stored = packed.reshape(-1, fmt.block_bytes).T.astype(np.int32)
    symbols = np.zeros((at.total, stored.shape[1]), np.int32)
    for byte, runs in zip(stored, LAYOUTS[fmt.name](at), strict=True):
        for run in runs:
            symbols[run.symbol] |= (byte & ((1 << run.width) - 1)) << run.first
            byte = byte >> run.width
    steps = _points(symbols[at.scales : at.offsets], grids.scales)
    offsets = _points(symbols[at.offsets : at.scale_unit], grids.offsets or Grid(0.0, 0.0))
    if grids.has_block_units:
        steps *= _points(symbols[at.scale_unit], FP16)
        offsets *= -_points(symbols[at.offset_unit], FP16)
    if grids.has_zero_points:
        offsets *= -steps
    codes = _points(symbols[at.codes : at.scales], grids.codes).reshape(len(steps), grids.group_size, -1)
    return (codes * steps[:, None] + offsets[:, None]).transpose(2, 0, 1).reshape(len(packed), -1)
