"""What a solver hands to a container: every stored field as an integer, not yet packed.

Symbols are uint16 [tiles, blocks, SymbolMap.total, LANES]; row r is lane r % LANES of tile r // LANES.
"""

from typing import NamedTuple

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
    assert fmt.scheme is not None
    groups = fmt.block_size // fmt.scheme.group_size
    units = fmt.block_size + 2 * groups
    return SymbolMap(0, fmt.block_size, fmt.block_size + groups, units, units + 1, units + 2)
