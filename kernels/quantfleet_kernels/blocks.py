"""Decodes blocks of `step * code + offset`. One set of tables serves the CPU's kernel and torch's devices."""

from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantfleet_kernels.formats import FP16, Format, Grid
from quantfleet_kernels.ggml_layout import SymbolMap, symbol_map, symbol_sources
from quantfleet_kernels.jit import helper, kernel, read_only
from quantfleet_kernels.nearest import aligned_floats
from quantfleet_kernels.points import points_of
from quantfleet_kernels.simd import LANES, Vector, load, look_up, store, to_floats, transpose

if TYPE_CHECKING:
    import torch
    from torch import Tensor


class Tables(NamedTuple):
    """Arrays, or tensors on one device. All but the first give the number for each pattern of a field."""

    sources: Any  # See `symbol_sources`.
    codes: Any
    scales: Any
    offsets: Any
    scale_units: Any
    offset_units: Any


@cache
def _tables(fmt: Format) -> Tables:
    grids = fmt.grids
    assert grids is not None
    # A field that a format lacks has the pattern 0. Adding -0.0 changes nothing, not even a zero's sign.
    offsets = points_of(grids.offsets) if grids.offsets else np.array([-0.0], np.float32)
    scale_units = offset_units = np.ones(1, np.float32)
    if grids.has_block_units:
        scale_units = points_of(FP16)
        offset_units = -scale_units if grids.offsets else offset_units
    arrays = points_of(grids.codes), points_of(grids.scales), offsets, scale_units, offset_units
    return Tables(symbol_sources(fmt), *map(read_only, arrays))


def decode_blocks(packed: NDArray[np.uint8], fmt: Format) -> NDArray[np.float32]:
    """Return float32 [blocks, block_size] of uint8 [blocks, block_bytes], on one core and without the GIL."""
    assert fmt.grids is not None
    if len(packed) < LANES:
        return decode_blocks(np.pad(packed, ((0, LANES - len(packed)), (0, 0))), fmt)[: len(packed)]
    decoded = np.empty((len(packed), fmt.block_size), np.float32)
    scratch = np.empty((fmt.block_bytes, LANES), np.uint8), aligned_floats(LANES, LANES)
    layout = _tables(fmt), symbol_map(fmt), fmt.grids.codes, fmt.grids.has_zero_points
    decode_tiles(read_only(packed), *layout, *scratch, decoded)
    return decoded


@helper
def _pattern(tile: NDArray[np.uint8], runs: NDArray[np.int32]) -> Vector:
    low = (load(tile, runs[0, 0]) >> runs[0, 1]) & runs[0, 2]
    if runs[1, 2]:
        return low | (((load(tile, runs[1, 0]) >> runs[1, 1]) & runs[1, 2]) << runs[1, 3])
    return low


@helper
def _code(pattern: Vector, grid: Grid, points: NDArray[np.float32]) -> Vector:
    if grid.is_table or grid.relative_spacing:
        return look_up(points, pattern)
    return to_floats(pattern << 24) * 2.0**-24 - grid.bias  # A signed byte. Faster than looking it up.


@kernel
def decode_tiles(
    packed: NDArray[np.uint8],
    tables: Tables,
    at: SymbolMap,
    codes: Grid,
    has_zero_points: bool,
    tile: NDArray[np.uint8],
    square: NDArray[np.float32],
    decoded: NDArray[np.float32],
) -> None:
    """A lane is a block. The last step each way overlaps the one before."""
    sources, groups = tables.sources, at.offsets - at.scales
    group_size = decoded.shape[1] // groups
    for start in range(0, len(packed), LANES):
        top = min(start, len(packed) - LANES)
        for byte in range(0, len(tile), LANES):
            first = min(byte, len(tile) - LANES)
            transpose(packed, (top, first), tile, (first, 0))
        scale_unit = look_up(tables.scale_units, _pattern(tile, sources[at.scale_unit]))
        offset_unit = look_up(tables.offset_units, _pattern(tile, sources[at.offset_unit]))
        for group in range(groups):
            step = look_up(tables.scales, _pattern(tile, sources[at.scales + group])) * scale_unit
            offset = look_up(tables.offsets, _pattern(tile, sources[at.offsets + group]))
            offset = offset * (step * -1 if has_zero_points else offset_unit)
            for left in range(group * group_size, (group + 1) * group_size, LANES):
                for column in range(LANES):
                    code = _code(_pattern(tile, sources[np.uint32(left + column)]), codes, tables.codes)
                    store(square, column, code * step + offset)
                transpose(square, (0, 0), decoded, (top, left))


@cache
def _tables_on(fmt: Format, device: "torch.device") -> Tables:
    import torch

    return Tables(*(torch.tensor(array, device=device) for array in _tables(fmt)))


def decode_block_tensor(packed: "Tensor", fmt: Format) -> "Tensor":
    """The same, for a tensor on any device. Nothing here waits for the device."""
    assert fmt.grids is not None
    tables, at = _tables_on(fmt, packed.device), symbol_map(fmt)

    def field(points: "Tensor", start: int, stop: int) -> "Tensor":
        byte, right, mask, left = tables.sources[start:stop].unbind(-1)
        low, high = (((packed[:, byte[:, n]] >> right[:, n]) & mask[:, n]) << left[:, n] for n in (0, 1))
        return points[low | high]

    steps = field(tables.scales, at.scales, at.offsets)
    steps *= field(tables.scale_units, at.scale_unit, at.offset_unit)
    offsets = field(tables.offsets, at.offsets, at.scale_unit)
    offsets *= -steps if fmt.grids.has_zero_points else field(tables.offset_units, at.offset_unit, at.total)
    codes = field(tables.codes, at.codes, at.scales).unflatten(1, (-1, fmt.grids.group_size))
    return codes.mul_(steps[:, :, None]).add_(offsets[:, :, None]).flatten(1)
