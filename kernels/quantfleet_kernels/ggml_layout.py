"""Where ggml keeps each bit of a block, as data, and how to put it there and take it back.

Symbols are a block's codes, scales, offsets and units before packing, each an integer of its own. They are
uint16 [tiles, blocks, SymbolMap.total, LANES]. A tile is LANES rows, which are solved side by side.
"""

from collections.abc import Callable
from functools import cache
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantfleet_kernels.formats import GROUP_SIZES, ROW_RUN, UNSCALED, Format
from quantfleet_kernels.jit import kernel, read_only
from quantfleet_kernels.simd import LANES, load, splat, store, to_ints, transpose


class SymbolMap(NamedTuple):
    """Where each kind of field starts among a block's symbols. Fields that a format lacks hold nothing.

    A codebook format's codes are the numbers of codewords, and its offsets are their signs or shifts.
    """

    codes: int
    scales: int
    offsets: int
    scale_unit: int
    offset_unit: int
    total: int


def _spans(fmt: Format) -> tuple[int, int, int]:
    """How many columns a code, a scale and an offset each stand for."""
    if book := fmt.codebook:
        return book.width, book.group_size, book.sign_span
    assert fmt.grids is not None
    return 1, fmt.grids.group_size, fmt.grids.group_size


def symbol_map(fmt: Format) -> SymbolMap:
    return SymbolMap(0, *accumulate([*(fmt.block_size // span for span in _spans(fmt)), 1, 1]))


def symbol_places(fmt: Format, order: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return where each symbol of a row lies, [blocks * total], if its columns were solved in that order.

    order: [columns], a permutation that splits no codeword, group or block.
    """
    at = symbol_map(fmt)
    block, column = np.divmod(np.argsort(order).reshape(-1, fmt.block_size), fmt.block_size)
    fields = [start + column[:, ::span] // span for start, span in zip(at[:3], _spans(fmt), strict=True)]
    units = np.broadcast_to([at.scale_unit, at.offset_unit], (len(block), 2))
    within = np.concatenate([*fields, units], axis=1)
    return (block[:, :1] * at.total + within).ravel()


class Bits(NamedTuple):
    """A run of bits of one symbol."""

    symbol: int
    first: int
    width: int


Byte = list[Bits]  # From the lowest bit up.


def _plane(start: int, symbols: int, width: int, stride: int = 1, first_bit: int = 0) -> list[Byte]:
    """Take `width` bits of each of so many symbols; those that share a byte are `stride` apart."""
    per_byte = 8 // width
    return [
        [Bits(run + index + slot * stride, first_bit, width) for slot in range(per_byte)]
        for run in range(start, start + symbols, stride * per_byte)
        for index in range(stride)
    ]


def _fp16(symbol: int) -> list[Byte]:
    return [[Bits(symbol, 0, 8)], [Bits(symbol, 8, 8)]]


def _four_bit_codes(at: SymbolMap, count: int = 32) -> list[Byte]:
    return _plane(at.codes, count, 4, stride=16)


def _five_bit_codes(at: SymbolMap) -> list[Byte]:
    return _plane(at.codes, 32, 1, first_bit=4) + _four_bit_codes(at)


def _six_bit_header(at: SymbolMap) -> list[Byte]:
    """The units, then eight scales and eight offsets in twelve bytes."""
    whole = [
        [Bits(field + group, 0, 6), Bits(field + group + 4, 4, 2)]
        for field in (at.scales, at.offsets)
        for group in range(4)
    ]
    nibbles = [[Bits(at.scales + group, 0, 4), Bits(at.offsets + group, 0, 4)] for group in range(4, 8)]
    return _fp16(at.scale_unit) + _fp16(at.offset_unit) + whole + nibbles


def _in_a_group(at: SymbolMap, bits: int = 4) -> list[Byte]:
    """Not ggml's: codes in the order that compressed-tensors has, then the scale."""
    return _plane(at.codes, at.scales - at.codes, bits) + _fp16(at.scales)


def _stream(*runs: Bits) -> list[Byte]:
    """Runs that follow each other in little-endian words, and so may cross from one byte to the next."""
    bits = [(run.symbol, run.first + bit) for run in runs for bit in range(run.width)]
    by_byte = (groupby(bits[at : at + 8], key=lambda bit: bit[0]) for at in range(0, len(bits), 8))
    return [[Bits(*(own := list(run))[0], len(own)) for _, run in byte] for byte in by_byte]


def _four(start: int, first: int, width: int) -> list[Bits]:
    return [Bits(start + index, first, width) for index in range(4)]


def _signs_and_scale(at: SymbolMap, group: int) -> list[Byte]:
    return _stream(*_four(at.offsets + 4 * group, 0, 7), Bits(at.scales + group, 0, 4))


def _each(count: int, part: Callable[[int], list[Byte]]) -> list[Byte]:
    return [byte for index in range(count) for byte in part(index)]


def _iq1_s(at: SymbolMap) -> list[Byte]:
    def word(n: int) -> list[Byte]:
        return _stream(*_four(at.codes + 4 * n, 8, 3), Bits(at.scales + n, 0, 3), Bits(at.offsets + n, 0, 1))

    return _fp16(at.scale_unit) + _plane(at.codes, 32, 8) + _each(8, word)


def _iq1_m(at: SymbolMap) -> list[Byte]:
    nibbles = (bits for n in range(32) for bits in (Bits(at.codes + n, 8, 3), Bits(at.offsets + n, 0, 1)))
    words = _each(4, lambda n: _stream(*_four(at.scales + 4 * n, 0, 3), Bits(at.scale_unit, 4 * n, 4)))
    return _plane(at.codes, 32, 8) + _stream(*nibbles) + words


LAYOUTS: dict[str, Callable[[SymbolMap], list[Byte]]] = {
    "Q8_0": lambda at: _fp16(at.scales) + _plane(at.codes, 32, 8),
    "Q4_0": lambda at: _fp16(at.scales) + _four_bit_codes(at),
    "Q4_1": lambda at: _fp16(at.scales) + _fp16(at.offsets) + _four_bit_codes(at),
    "Q5_0": lambda at: _fp16(at.scales) + _five_bit_codes(at),
    "Q5_1": lambda at: _fp16(at.scales) + _fp16(at.offsets) + _five_bit_codes(at),
    "Q2_K": lambda at: (
        [[Bits(at.scales + group, 0, 4), Bits(at.offsets + group, 0, 4)] for group in range(16)]
        + _plane(at.codes, 256, 2, stride=32)
        + _fp16(at.scale_unit)
        + _fp16(at.offset_unit)
    ),
    "Q3_K": lambda at: (
        _plane(at.codes, 256, 1, stride=32, first_bit=2)
        + _plane(at.codes, 256, 2, stride=32)
        + _plane(at.scales, 16, 4, stride=8)
        + _plane(at.scales, 16, 2, stride=4, first_bit=4)
        + _fp16(at.scale_unit)
    ),
    "Q4_K": lambda at: _six_bit_header(at) + _plane(at.codes, 256, 4, stride=32),
    "Q5_K": lambda at: (
        _six_bit_header(at)
        + _plane(at.codes, 256, 1, stride=32, first_bit=4)
        + _plane(at.codes, 256, 4, stride=32)
    ),
    "Q6_K": lambda at: (
        _plane(at.codes, 256, 4, stride=64)
        + _plane(at.codes, 256, 2, stride=32, first_bit=4)
        + _plane(at.scales, 16, 8)
        + _fp16(at.scale_unit)
    ),
    "IQ1_S": _iq1_s,
    "IQ1_M": _iq1_m,
    "IQ2_XXS": lambda at: (
        _fp16(at.scale_unit) + _each(8, lambda n: _plane(at.codes + 4 * n, 4, 8) + _signs_and_scale(at, n))
    ),
    "IQ2_XS": lambda at: (
        _fp16(at.scale_unit)
        + _each(32, lambda n: _stream(Bits(at.codes + n, 0, 9), Bits(at.offsets + n, 0, 7)))
        + _plane(at.scales, 16, 4)
    ),
    "IQ2_S": lambda at: (
        _fp16(at.scale_unit)
        + _plane(at.codes, 32, 8)
        + _plane(at.offsets, 32, 8)
        + _plane(at.codes, 32, 2, first_bit=8)
        + _plane(at.scales, 16, 4)
    ),
    "IQ3_XXS": lambda at: (
        _fp16(at.scale_unit) + _plane(at.codes, 64, 8) + _each(8, lambda n: _signs_and_scale(at, n))
    ),
    "IQ3_S": lambda at: (
        _fp16(at.scale_unit)
        + _plane(at.codes, 64, 8)
        + _plane(at.codes, 64, 1, first_bit=8)
        + _plane(at.offsets, 32, 8)
        + _plane(at.scales, 8, 4)
    ),
    "IQ4_NL": lambda at: _fp16(at.scales) + _four_bit_codes(at),
    "IQ4_XS": lambda at: (
        _fp16(at.scale_unit)
        + _plane(at.scales, 8, 2, first_bit=4)
        + _plane(at.scales, 8, 4)
        + _four_bit_codes(at, 256)
    ),
    "MXFP4": lambda at: _plane(at.scales, 1, 8) + _four_bit_codes(at),
    "NVFP4": lambda at: _plane(at.scales, 4, 8) + _plane(at.codes, 64, 4, stride=8),
    **{f"INT4_G{size}": _in_a_group for size in GROUP_SIZES},
    **{f"INT4_ASYM_G{size}": lambda at: _in_a_group(at) + _plane(at.offsets, 1, 8) for size in GROUP_SIZES},
    **{f"INT8_G{size}": lambda at: _in_a_group(at, 8) for size in GROUP_SIZES},
    **{fmt.name: lambda at: _plane(at.codes, ROW_RUN, 8) for fmt in UNSCALED.values()},
}


@cache
def _moves(fmt: Format) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Return rows of (symbol, right shift, mask, left shift), and the row at which each byte's rows end."""
    moves, ends = [], []
    for byte in LAYOUTS[fmt.name](symbol_map(fmt)):
        position = 0
        for bits in byte:
            moves.append((bits.symbol, bits.first, (1 << bits.width) - 1, position))
            position += bits.width
        ends.append(len(moves))
    assert len(ends) == fmt.block_bytes
    return read_only(np.array(moves, np.int32)), read_only(np.array(ends, np.int32))


def pack(symbols: NDArray[np.uint16], fmt: Format) -> NDArray[np.uint8]:
    """Return symbols as ggml's rows, uint8 [tiles * LANES, row_bytes]."""
    tiles, blocks = symbols.shape[:2]
    row_bytes = blocks * fmt.block_bytes
    packed = np.empty((tiles * LANES, row_bytes), np.uint8)
    pack_tiles(read_only(symbols), *_moves(fmt), np.empty((row_bytes, LANES), np.uint8), packed)
    return packed


def pack_swept(symbols: NDArray[np.uint16], fmt: Format, order: NDArray[np.int64]) -> NDArray[np.uint8]:
    """The same, where column order[i] was the i-th to be solved."""
    in_file_order = symbols.reshape(len(symbols), -1, LANES).take(symbol_places(fmt, order), axis=1)
    return pack(in_file_order.reshape(symbols.shape), fmt)


@cache
def symbol_sources(fmt: Format) -> NDArray[np.int32]:
    """Return [symbols, runs, 4]: the (byte, right shift, mask, left shift) of each run of a symbol's bits.

    The lowest comes first. A scalar format has two runs. One that is not needed has a mask of zero.
    """
    moves, ends = _moves(fmt)
    total = symbol_map(fmt).total
    sources, used = np.zeros((total, 4 if fmt.codebook else 2, 4), np.int32), np.zeros(total, int)
    for move, (symbol, first, mask, position) in sorted(enumerate(moves), key=lambda each: each[1][1]):
        sources[symbol, used[symbol]] = np.searchsorted(ends, move, side="right"), position, mask, first
        used[symbol] += 1
    return read_only(sources)


@kernel
def pack_tiles(
    symbols: NDArray[np.uint16],
    moves: NDArray[np.int32],
    ends: NDArray[np.int32],
    tile_bytes: NDArray[np.uint8],
    packed: NDArray[np.uint8],
) -> None:
    row_bytes = len(tile_bytes)
    for tile in range(symbols.shape[0]):
        for block in range(symbols.shape[1]):
            fields = symbols[tile, block]
            start = 0
            for index in range(len(ends)):
                byte = to_ints(splat(0))
                for move in range(np.uint32(start), np.uint32(ends[index])):
                    bits = (load(fields, moves[move, 0]) >> moves[move, 1]) & moves[move, 2]
                    byte = byte | (bits << moves[move, 3])
                store(tile_bytes, block * len(ends) + index, byte)
                start = ends[index]
        for column in range(0, row_bytes, LANES):
            left = min(column, row_bytes - LANES)  # The last step overlaps. No row is under LANES bytes.
            transpose(tile_bytes, (left, 0), packed, (tile * LANES, left))
