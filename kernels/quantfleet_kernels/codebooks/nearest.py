"""The nearest codewords to a group at a given step: an exact search of the whole grid.

Columns have few levels, so the errors of all possible halves of a codeword make a small table, and a
codeword's error is the sum of two of its rows. A key is that error with the codeword's number in its last
bits, so that comparing errors carries the number along.
"""

import numpy as np

from quantfleet_kernels import simd
from quantfleet_kernels.codebooks.book import BUNCH, ENTRY_BITS, HALVES, QUARTERS, Book
from quantfleet_kernels.formats import RUN, SHIFT
from quantfleet_kernels.jit import helper
from quantfleet_kernels.search import Floats
from quantfleet_kernels.simd import (
    Vector,
    from_bits,
    load,
    load_at,
    magnitude,
    minimum,
    splat,
    store,
    to_bits,
    where,
)

NUMBER_BITS = 11  # The next bit of a key is set if SHIFT is subtracted.
NUMBER_MASK, _TAG_MASK = 2**NUMBER_BITS - 1, 2 ** (NUMBER_BITS + 1) - 1
_FORM_MASK = 127
WORDS = 8  # The most in a group.
_LEAST_ERROR = 1e-30  # Keeps keys out of the subnormal numbers, which are slow.


def table_rows(book: Book) -> int:
    """Pairs take the quarters' place once the halves are made."""
    return 2 * HALVES + max(4 * QUARTERS, len(book.pairs) // 2)


@helper
def take_signs(values: Floats, weights: Floats, book: Book, targets: Floats, signs: Floats) -> None:
    """Fill targets with what unsigned codewords should come near, and signs with 1 or -1 for each column."""
    for start in range(0, len(values), RUN):
        product, least, cheapest = splat(1), splat(np.inf), splat(0)
        for column in range(start, start + RUN):
            value = load(values, column)
            sign = where(value < 0, -1, 1) if book.sign_bits else splat(1)
            store(signs, column, sign)
            cost = magnitude(value) * weights[column]
            product, cheapest = product * sign, where(cost < least, column, cheapest)
            least = minimum(cost, least)
        # An odd number of negatives cannot be stored, so the column that it hurts least gets the wrong sign.
        wrong = where(product < 0, cheapest, -1) if book.sign_bits == RUN - 1 else splat(-1)
        for column in range(start, start + RUN):
            sign = load(signs, column) * where(magnitude(wrong - column) < 0.5, -1, 1)
            store(signs, column, sign)
            store(targets, column, load(values, column) * sign)


@helper
def _error(targets: Floats, weights: Floats, column: int, decoded: Vector) -> Vector:
    miss = load(targets, column) - decoded
    return miss * miss * weights[np.uint32(column)]


@helper
def _tabulate(
    targets: Floats, weights: Floats, step: Vector, shift: float, book: Book, table: Floats
) -> None:
    """Fill table with a word's error for each form of its first half, of its second, and of each quarter."""
    levels, quarters = book.levels, table[2 * HALVES :]
    for quarter in range(4):
        if book.width == 4:
            for form in range(8):
                error = _error(targets, weights, quarter, step * levels[form])
                store(quarters, QUARTERS * quarter + form, error)
            continue
        for first in range(3):
            error = _error(targets, weights, 2 * quarter, step * (levels[first] + np.float32(shift)))
            for second in range(3):
                other = _error(targets, weights, 2 * quarter + 1, step * (levels[second] + np.float32(shift)))
                store(quarters, QUARTERS * quarter + 3 * first + second, error + other)
    form = simd.to_ints(splat(0))
    for first in range(QUARTERS):
        left, right = load(quarters, first), load(quarters, 2 * QUARTERS + first) + _LEAST_ERROR
        for second in range(QUARTERS):
            store(table, QUARTERS * first + second, left + load(quarters, QUARTERS + second))
            error = right + load(quarters, 3 * QUARTERS + second)
            store(table, HALVES + QUARTERS * first + second, _tagged(error, form, _FORM_MASK))
            form = form + 1


@helper
def _tagged(error: Vector, tag: Vector, mask: int) -> Vector:
    return from_bits((to_bits(error) & ~mask) | tag)


@helper
def _least_key(table: Floats, book: Book) -> Vector:
    for pair in range(np.uint64(len(book.pairs) // 2)):
        one, other = book.pairs[pair + pair], book.pairs[pair + pair + np.uint64(1)]
        store(table, np.uint64(2 * HALVES) + pair, minimum(load_at(table, one), load_at(table, other)))
    least, best_first, best_second = splat(np.inf), splat(0), splat(0)
    for bunch in range(np.uint64(len(book.firsts))):
        at = bunch * np.uint64(1 + BUNCH)
        second = load_at(table, book.bunches[at + np.uint64(1)])
        for index in range(2, 1 + BUNCH):
            second = minimum(second, load_at(table, book.bunches[at + np.uint64(index)]))
        error = second + load_at(table, book.bunches[at])
        is_better, least = error < least, minimum(error, least)
        best_first = where(is_better, book.firsts[bunch], best_first)
        best_second = where(is_better, second, best_second)
    number = simd.look_up(book.numbers, simd.to_ints(best_first) + (to_bits(best_second) & _FORM_MASK))
    return _tagged(least, simd.to_ints(number), _TAG_MASK)


@helper
def search_group(
    targets: Floats, weights: Floats, step: Vector, book: Book, table: Floats, keys: Floats
) -> Vector:
    """Fill keys [2 * WORDS], from the start, with a key for each codeword. Return the group's error."""
    words, error, unshifted = len(targets) // book.width, splat(0), splat(0)
    for side in range(1 if book.sign_bits else 2):
        shift = 0.0 if book.sign_bits else SHIFT - 2 * SHIFT * side
        unshifted, error = error, splat(0)
        for word in range(words):
            _tabulate(targets[word * book.width :], weights[word * book.width :], step, shift, book, table)
            key = from_bits(to_bits(_least_key(table, book)) | (side << NUMBER_BITS))
            store(keys, side * WORDS + word, key)
            error = error + key
    if book.sign_bits:
        return error
    subtracts, error = error < unshifted, splat(0)
    for word in range(words):
        added, subtracted = load(keys, word), load(keys, WORDS + word)
        key = minimum(added, subtracted) if book.sign_span == RUN else where(subtracts, subtracted, added)
        store(keys, word, key)
        error = error + key
    return error


@helper
def spell(keys: Floats, book: Book, levels: Floats) -> None:
    """Fill levels with the codewords that keys name, shifted but without their signs."""
    for quad in range(len(levels) // 4):
        tag = to_bits(load(keys, 4 * quad // book.width))
        entries = simd.to_ints(simd.look_up(book.quads[quad % len(book.quads)], tag & NUMBER_MASK))
        shift = SHIFT - 2 * SHIFT * simd.to_floats((tag >> NUMBER_BITS) & 1)
        lowest = shift * (0 if book.sign_bits else 1) + book.levels[0]
        for index in range(4):
            entry = simd.to_floats((entries >> (ENTRY_BITS * index)) & (2**ENTRY_BITS - 1))
            store(levels, 4 * quad + index, entry * book.multiplier + lowest)
