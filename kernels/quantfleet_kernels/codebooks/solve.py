"""Encodes blocks on the CPU, with or without error feedback.

A rough step for each group gives the block's d. Each group is then searched at the few scales around that
step which can be stored, so its codewords are the best ones for what the file will hold.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantfleet_kernels import simd
from quantfleet_kernels.codebooks.book import HEADROOM, LARGEST_BOOST, Book, book_of
from quantfleet_kernels.codebooks.nearest import (
    NUMBER_BITS,
    NUMBER_MASK,
    WORDS,
    search_group,
    spell,
    table_rows,
    take_signs,
)
from quantfleet_kernels.formats import FP16, RUN, Format
from quantfleet_kernels.grids import bit_pattern, clamp, snap
from quantfleet_kernels.jit import helper, kernel, read_only
from quantfleet_kernels.nearest import aligned_floats
from quantfleet_kernels.search import Floats
from quantfleet_kernels.simd import LANES, Vector, load, maximum, minimum, splat, store, transpose, where
from quantfleet_kernels.sweep import pass_on


class _Scratch(NamedTuple):
    """Each is [n, LANES]."""

    values: Floats  # A block: decoded where it is rounded already.
    targets: Floats  # These three are of a group's columns.
    signs: Floats
    levels: Floats
    steps: Floats  # These two are of a block's groups.
    boosts: Floats
    table: Floats
    keys: Floats
    best_keys: Floats


def solve(
    values: Floats, fmt: Format, weights: Floats, carry: Floats | None = None
) -> tuple[NDArray[np.uint16], Floats]:
    """Return the symbols of finite values [tiles * LANES, columns], and with a carry what they decode to.

    weights: [columns], from `group_weights`.
    carry: [256, 256], for one block. Column j of a later group loses carry[i, j] times column i's error.
    """
    book, (rows, columns), size = book_of(fmt), values.shape, fmt.block_size
    symbols = np.zeros((rows // LANES, columns // size, book.places.total, LANES), np.uint16)
    decoded = np.empty((0, 0) if carry is None else values.shape, np.float32)
    counts = size, *[book.group_size] * 3, *[size // book.group_size] * 2, table_rows(book), 2 * WORDS, WORDS
    scratch = _Scratch(*(aligned_floats(count, LANES) for count in counts))
    scratch.table[:] = 0  # A quarter of eight forms leaves rows unwritten, and garbage may be slow to add.
    carry = read_only(decoded if carry is None else carry)
    solve_tiles(read_only(values), read_only(weights), carry, book, scratch, symbols, decoded)
    return symbols, decoded


@kernel
def solve_tiles(
    source: Floats,
    weights: Floats,
    carry: Floats,
    book: Book,
    scratch: _Scratch,
    symbols: NDArray[np.uint16],
    decoded: Floats,
) -> None:
    values, size = scratch.values, book.group_size
    for tile in range(symbols.shape[0]):
        for block in range(symbols.shape[1]):
            left, fields, widest = block * len(values), symbols[tile, block], splat(0)
            for column in range(0, len(values), LANES):
                transpose(source, (tile * LANES, left + column), values, (column, 0))
            for group in range(len(scratch.steps)):
                own_weights = weights[left + group * size : left + (group + 1) * size]
                _aim(values[group * size : (group + 1) * size], own_weights, splat(1), book, scratch)
                step, boost = _fit(own_weights, book, scratch)
                store(scratch.steps, group, step)
                store(scratch.boosts, group, boost)
                widest = maximum(step, widest)
            unit = snap(widest * HEADROOM / (2 * book.top_scale + 1), FP16)
            store(fields, book.places.scale_unit, bit_pattern(unit, FP16))
            for group in range(len(scratch.steps)):
                own = values[group * size : (group + 1) * size]
                own_weights = weights[left + group * size : left + (group + 1) * size]
                _aim(own, own_weights, load(scratch.boosts, group), book, scratch)
                scale = _choose_scale(own_weights, load(scratch.steps, group), unit, book, scratch)
                _store_group(fields, group, scale, book, scratch)
                if len(carry):
                    _decode_group(own, unit * (2 * scale + 1), book, scratch)
                    pass_on(values, carry, group * size, scratch.levels)
            for column in range(0, decoded.shape[1], LANES):
                transpose(values, (column, 0), decoded, (tile * LANES, column))


@helper
def _aim(values: Floats, weights: Floats, boost: Vector, book: Book, scratch: _Scratch) -> None:
    for column in range(len(values)):
        value = clamp(load(values, column), -book.largest_value, book.largest_value)
        store(values, column, value)
        store(scratch.targets, column, value * boost)
    take_signs(scratch.targets, weights, book, scratch.targets, scratch.signs)


@helper
def _fit(weights: Floats, book: Book, scratch: _Scratch) -> tuple[Vector, Vector]:
    """Return a group's rough step, and how much its values are enlarged to undo their shrinkage."""
    targets, levels = scratch.targets, scratch.levels
    energy, spread, total = splat(0), splat(0), np.float32(0)
    for column in range(len(targets)):
        square, root = load(targets, column) * load(targets, column), np.sqrt(weights[column])
        energy, spread, total = energy + square * weights[column], spread + square * root, total + root
    step = simd.square_root(spread / total) / book.typical_level
    search_group(targets, weights, step, book, scratch.table, scratch.keys)
    spell(scratch.keys, book, levels)
    overlap, norm = splat(0), splat(0)
    for column in range(len(targets)):
        weighted = load(levels, column) * weights[column]
        overlap, norm = overlap + weighted * load(targets, column), norm + weighted * load(levels, column)
    step = maximum(overlap / norm, 0)
    boost = clamp(1 + book.restored * (energy / (step * overlap) - 1), 1, LARGEST_BOOST)
    return step * boost, boost


@helper
def _choose_scale(weights: Floats, step: Vector, unit: Vector, book: Book, scratch: _Scratch) -> Vector:
    """Return the best stored scale near step, and leave its keys in best_keys."""
    first = clamp(simd.round_even((step / unit - book.trials) * 0.5), 0, book.top_scale + 1 - book.trials)
    best, least = first, splat(np.inf)
    for trial in range(book.trials):
        scale = first + trial
        error = search_group(
            scratch.targets, weights, unit * (2 * scale + 1), book, scratch.table, scratch.keys
        )
        is_better = error < least
        best, least = where(is_better, scale, best), minimum(error, least)
        for word in range(book.group_size // book.width):
            kept = where(is_better, load(scratch.keys, word), load(scratch.best_keys, word))
            store(scratch.best_keys, word, kept)
    return best


@helper
def _store_group(
    fields: NDArray[np.uint16], group: int, scale: Vector, book: Book, scratch: _Scratch
) -> None:
    at, words, spans = book.places, book.group_size // book.width, book.group_size // book.sign_span
    store(fields, at.scales + group, simd.to_ints(scale))
    for word in range(words):
        store(
            fields, at.codes + group * words + word, simd.to_bits(load(scratch.best_keys, word)) & NUMBER_MASK
        )
    for span in range(spans):
        bits = (simd.to_bits(load(scratch.best_keys, span)) >> NUMBER_BITS) & 1
        for index in range(book.sign_bits):
            bits = bits | ((simd.to_bits(load(scratch.signs, RUN * span + index)) >> 31) << index)
        store(fields, at.offsets + group * spans + span, bits)


@helper
def _decode_group(values: Floats, step: Vector, book: Book, scratch: _Scratch) -> None:
    """Replace values by what they decode to, and leave decoded minus wanted in levels."""
    spell(scratch.best_keys, book, scratch.levels)
    for column in range(len(values)):
        rounded = load(scratch.levels, column) * load(scratch.signs, column) * step
        store(scratch.levels, column, rounded - load(values, column))
        store(values, column, rounded)
