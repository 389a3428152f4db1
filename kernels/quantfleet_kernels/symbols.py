"""Symbols: the codes, scales, offsets and units of the scalar codec, each an integer, not yet packed.

They are uint16 [tiles, blocks, SymbolMap.total, LANES]. A tile is LANES rows, which are solved side by side.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantfleet_kernels.formats import Format


class SymbolMap(NamedTuple):
    """Where each kind of field starts among a block's symbols. Fields that a format lacks hold nothing."""

    codes: int
    scales: int
    offsets: int
    scale_unit: int
    offset_unit: int
    total: int


def symbol_map(fmt: Format) -> SymbolMap:
    assert fmt.grids is not None
    groups = fmt.block_size // fmt.grids.group_size
    units = fmt.block_size + 2 * groups
    return SymbolMap(0, fmt.block_size, fmt.block_size + groups, units, units + 1, units + 2)


def symbol_places(fmt: Format, order: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return where each symbol of a row lies, [blocks * total], if its columns were solved in that order.

    order: [columns], a permutation that splits no group or block.
    """
    assert fmt.grids is not None
    at, group_size = symbol_map(fmt), fmt.grids.group_size
    block, column = np.divmod(np.argsort(order).reshape(-1, fmt.block_size), fmt.block_size)
    group = column[:, ::group_size] // group_size
    units = np.broadcast_to([at.scale_unit, at.offset_unit], (len(block), 2))
    within = np.concatenate([at.codes + column, at.scales + group, at.offsets + group, units], axis=1)
    return (block[:, :1] * at.total + within).ravel()
