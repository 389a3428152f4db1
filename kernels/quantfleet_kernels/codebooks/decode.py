"""Decodes blocks of codewords. One set of tables serves the CPU's kernel and torch's devices."""

from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantfleet_kernels.codebooks.book import grid_of
from quantfleet_kernels.formats import FP16, RUN, SHIFT, Format
from quantfleet_kernels.ggml_layout import SymbolMap, symbol_map, symbol_sources
from quantfleet_kernels.jit import helper, kernel, read_only
from quantfleet_kernels.points import points_of
from quantfleet_kernels.search import Floats

if TYPE_CHECKING:
    import torch
    from torch import Tensor


class Tables(NamedTuple):
    """Arrays, or tensors on one device. A run decodes as step * (codewords * signs + shift)."""

    sources: Any  # See `symbol_sources`.
    codewords: Any  # [count, width]
    signs: Any  # [patterns of an offset, RUN]
    shifts: Any  # [patterns of an offset]
    units: Any


@cache
def _tables(fmt: Format) -> Tables:
    book = fmt.codebook
    assert book is not None
    signs, shifts = np.ones((2, RUN)), np.array([SHIFT, -SHIFT])
    if book.sign_bits:
        is_negative = np.arange(2**book.sign_bits)[:, None] >> np.arange(RUN) & 1
        if book.sign_bits < RUN:
            is_negative[:, -1] = is_negative.sum(axis=1) % 2
        signs, shifts = 1 - 2 * is_negative, np.zeros(len(is_negative))
    arrays = grid_of(fmt) * book.multiplier, signs, shifts, points_of(FP16)
    return Tables(symbol_sources(fmt), *(read_only(array.astype(np.float32)) for array in arrays))


def decode_blocks(packed: NDArray[np.uint8], fmt: Format) -> Floats:
    """Return float32 [blocks, block_size] of uint8 [blocks, block_bytes], on one core and without the GIL."""
    decoded = np.empty((len(packed), fmt.block_size), np.float32)
    decode_runs(read_only(packed), _tables(fmt), symbol_map(fmt), decoded)
    return decoded


@helper
def _symbol(block: NDArray[np.uint8], sources: NDArray[np.int32], place: int) -> np.uint32:
    runs, symbol = sources[np.uint32(place)], 0
    for run in range(len(runs)):
        if not runs[run, 2]:
            break
        symbol |= ((block[np.uint32(runs[run, 0])] >> runs[run, 1]) & runs[run, 2]) << runs[run, 3]
    return np.uint32(symbol)


@kernel
def decode_runs(packed: NDArray[np.uint8], tables: Tables, at: SymbolMap, decoded: Floats) -> None:
    sources, runs, words = tables.sources, decoded.shape[1] // RUN, at.scales - at.codes
    scales, offsets = at.offsets - at.scales, at.scale_unit - at.offsets
    for number in range(len(packed)):
        block = packed[number]
        unit = tables.units[_symbol(block, sources, at.scale_unit)]
        for run in range(runs):
            step = unit * np.float32(2 * _symbol(block, sources, at.scales + run * scales // runs) + 1)
            offset = _symbol(block, sources, at.offsets + run * offsets // runs)
            for half in range(2):
                word = _symbol(block, sources, at.codes + (2 * run + half) * words // (2 * runs))
                entries = tables.codewords[word, 4 * half * (words == runs) :]
                signs, out = tables.signs[offset, 4 * half :], decoded[number, RUN * run + 4 * half :]
                for index in range(4):
                    out[index] = (entries[index] * signs[index] + tables.shifts[offset]) * step


@cache
def _tables_on(fmt: Format, device: "torch.device") -> Tables:
    import torch

    return Tables(*(torch.tensor(array, device=device) for array in _tables(fmt)))


def decode_block_tensor(packed: "Tensor", fmt: Format) -> "Tensor":
    """The same, for a tensor on any device. Nothing here waits for the device."""
    tables, at = _tables_on(fmt, packed.device), symbol_map(fmt)
    byte, right, mask, left = tables.sources.unbind(-1)
    symbols = (((packed[:, byte] >> right) & mask) << left).sum(dim=2)
    codes, scales, offsets, unit, _ = symbols.tensor_split(at[1:-1], dim=1)
    runs = tables.codewords[codes].view(len(packed), offsets.shape[1], -1, RUN)
    runs.mul_(tables.signs[offsets][:, :, None]).add_(tables.shifts[offsets][:, :, None, None])
    steps = tables.units[unit] * (2 * scales + 1)
    return runs.view(*steps.shape, -1).mul_(steps[:, :, None]).flatten(1)
