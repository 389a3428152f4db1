"""What the search is given: a format's codewords in the forms that it reads, and how hard to try."""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantfleet_kernels.formats import FP16, SHIFT, Format
from quantfleet_kernels.ggml_layout import SymbolMap, symbol_map
from quantfleet_kernels.jit import read_only
from quantfleet_kernels.search import Floats
from quantfleet_kernels.simd import LANES

ENTRY_BITS = 6
# A quarter of a codeword is two columns of three levels, or one of eight, and so has at most nine forms.
QUARTERS = 9
HALVES = QUARTERS**2
BUNCH = 4  # Codewords with the same first half, which are searched together.
_PAIR_USES = 4  # Two second halves are compared once for all if both follow this many first halves.
# Of the largest in its group. The search compares errors to about as many digits.
LEAST_WEIGHT = 1e-3


class Effort(NamedTuple):
    typical_level: float  # A group's step is first taken to be its root mean square over this.
    trials: int  # How many stored scales are searched, around the step that is then fitted.


EFFORTS = {
    "IQ1_S": Effort(0.85, 2),
    "IQ1_M": Effort(0.85, 3),
    "IQ2_XXS": Effort(2.8, 5),
    "IQ2_XS": Effort(2.9, 6),
    "IQ2_S": Effort(2.95, 5),
    "IQ3_XXS": Effort(6.1, 7),
    "IQ3_S": Effort(5.8, 7),
}
HEADROOM = 1.06  # The top scale lies this far over a block's widest step, which can then try larger ones too.
# Least squares shrinks every matrix alike, and that adds up from block to block as noise does not.
# Undoing it costs noise, so only this share is undone.
RESTORED = 0.5
LARGEST_BOOST = 1.5  # A group that no codeword resembles would otherwise be blown up.


@cache
def grid_of(fmt: Format) -> Floats:
    """Return ggml's codewords, [count, width], whole numbers."""
    from gguf import quants

    kind = getattr(quants, fmt.name)
    kind.init_grid()
    return read_only(kind.grid.reshape(kind.grid_shape).astype(np.float32))


class Book(NamedTuple):
    """One type for every format, so that one compiled kernel serves them all."""

    width: int
    group_size: int
    multiplier: float
    top_scale: int
    sign_bits: int
    sign_span: int
    typical_level: float
    trials: int
    restored: float
    places: SymbolMap
    largest_value: float
    levels: Floats  # What an entry can be, rising, times the multiplier.
    pairs: NDArray[np.uint16]  # Where each pair's two rows lie in the table, in bytes.
    bunches: NDArray[np.uint16]  # The same for each bunch's first half, and its second halves or pairs.
    firsts: Floats  # [bunches]: the first half's form, times HALVES.
    numbers: Floats  # [HALVES * HALVES]: the codeword that has both halves' forms, where there is one.
    quads: Floats  # [width / 4, count]: four entries, less the lowest, in ENTRY_BITS each of a whole number.


def _pairs_and_bunches(halves: NDArray[np.int64]) -> tuple[list[list[int]], list[list[int]]]:
    """Return rows of the table: first halves, then second halves, then the lesser of each pair."""
    follows, pairs = np.zeros((HALVES, 2 * HALVES), np.float32), []
    follows[halves[:, 0], HALVES + halves[:, 1]] = 1
    while (together := np.triu(follows.T @ follows, 1)).max() >= _PAIR_USES:
        pairs.append(list(divmod(int(together.argmax()), len(together))))
        both = follows[:, pairs[-1]].prod(axis=1, keepdims=True)
        follows[:, pairs[-1]] -= both
        follows = np.hstack([follows, both])
    bunches = []
    for first, seconds in enumerate(map(np.flatnonzero, follows)):
        # A short bunch is filled up with repeats.
        bunches += [[first, *each] for each in np.resize(seconds, (-(-len(seconds) // BUNCH), BUNCH))]
    return pairs, bunches


def _in_bytes(rows: list[list[int]]) -> NDArray[np.uint16]:
    return read_only(np.array(rows, np.uint16).ravel() * np.uint16(4 * LANES))


@cache
def book_of(fmt: Format) -> Book:
    book, grid = fmt.codebook, grid_of(fmt)
    assert book is not None
    entries, digits = np.unique(grid, return_inverse=True)
    quarters = digits.reshape(len(grid), 2, 2, -1) @ len(entries) ** np.arange(book.width // 4)[::-1]
    halves = quarters @ [QUARTERS, 1]
    (pairs, bunches), numbers = _pairs_and_bunches(halves), np.zeros(HALVES**2, np.float32)
    numbers[halves @ [HALVES, 1]] = np.arange(len(grid))
    quads = (grid - entries[0]).reshape(len(grid), -1, 4) @ 2.0 ** (ENTRY_BITS * np.arange(4))
    top_level = float(entries[-1]) * book.multiplier + (0 if book.sign_bits else SHIFT)
    return Book(
        **vars(book),
        **EFFORTS[fmt.name]._asdict(),
        restored=RESTORED,
        places=symbol_map(fmt),
        largest_value=FP16.high * (2 * book.top_scale + 1) * top_level,
        levels=read_only(entries * np.float32(book.multiplier)),
        pairs=_in_bytes(pairs),
        bunches=_in_bytes(bunches),
        firsts=read_only(np.array([first * HALVES for first, *_ in bunches], np.float32)),
        numbers=read_only(numbers),
        quads=read_only(quads.T.astype(np.float32)),
    )


def group_weights(importance: Floats, group_size: int) -> Floats:
    """Return importance [columns], of any magnitude, over its group's largest. All zeros are even."""
    grouped = importance.astype(np.float64).reshape(-1, group_size)
    largest = grouped.max(axis=1, keepdims=True)
    relative = np.divide(grouped, largest, out=np.ones_like(grouped), where=largest > 0)
    return read_only(np.maximum(relative, LEAST_WEIGHT).astype(np.float32).ravel())
