"""The codebook search. The CPU's `codebooks.solve` explains the method.

Here a product scores the grid: at step a and with weights w, the error of codeword c from targets u is
a constant plus the rows (a^2 w, -2 a w u) times the columns (c^2, c).
"""

from dataclasses import make_dataclass
from functools import cache

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from quantfleet_kernels import formats
from quantfleet_kernels.codebooks import book as tuning
from quantfleet_kernels.codebooks.book import Book, book_of, grid_of
from quantfleet_kernels.cuda.grids import bit_pattern, snap
from quantfleet_kernels.cuda.scales import saturate
from quantfleet_kernels.cuda.sweep import pass_on
from quantfleet_kernels.cuda.symbols import LANES, block_fields, empty_symbols
from quantfleet_kernels.formats import FP16, Format, integers

_RUN, _SHIFT = tl.constexpr(formats.RUN), tl.constexpr(formats.SHIFT)
_HEADROOM, _LARGEST_BOOST = tl.constexpr(tuning.HEADROOM), tl.constexpr(tuning.LARGEST_BOOST)
_INFINITY = tl.constexpr(float("inf"))
_DEPTH = tl.constexpr(16)  # Of the product. It is the least that Triton takes, so short codewords are padded.
_CHUNK = tl.constexpr(128)  # Codewords in one product.
_WARPS = 8

# All that the kernel knows of a format. Triton keys its cache on this object's repr.
_FIELDS = Book._fields[: Book._fields.index("levels")]
Constants = make_dataclass("Constants", ["block_size", "count", "units", "firsts", *_FIELDS], frozen=True)


@cache  # A copy to the device waits for its queue to drain, so the sweep cannot afford one per panel.
def _upload(device: torch.device, fmt: Format) -> tuple[Tensor, Tensor]:
    """Return the codewords [count, width], and the product's columns [_DEPTH, count]."""
    codewords = grid_of(fmt) * np.float32(book_of(fmt).multiplier)
    columns = np.zeros((_DEPTH.value, len(codewords)), np.float32)
    stride = _DEPTH.value // codewords.shape[1]
    columns[::stride], columns[stride // 2 :: stride] = np.square(codewords.T), codewords.T
    return torch.tensor(codewords, device=device), torch.tensor(columns, device=device)


def solve(values: Tensor, fmt: Format, weights: Tensor, carry: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Do as the CPU's does, on the device of values and without waiting for it."""
    book, symbols = book_of(fmt), empty_symbols(values, fmt)
    firsts = integers(0, book.top_scale + 1 - book.trials)
    constants = Constants(fmt.block_size, len(grid_of(fmt)), FP16, firsts, *book[: len(_FIELDS)])
    panel = values.clone(memory_format=torch.contiguous_format)
    arrays = panel, weights.contiguous(), (weights if carry is None else carry).contiguous(), symbols
    with torch.cuda.device_of(values):
        # One stage, so that no load of the panel is issued ahead of the barrier that guards it.
        solve_blocks[symbols.shape[:2]](
            *arrays,
            *_upload(values.device, fmt),
            panel.shape[1],
            int(carry is not None),
            constants,
            num_warps=_WARPS,
            num_stages=1,
        )
    return symbols, panel


@triton.jit(do_not_specialize=["feeds_back"])
def solve_blocks(
    panel: tl.tensor,
    column_weights: tl.tensor,
    carry: tl.tensor,
    symbols: tl.tensor,
    codewords: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    feeds_back: tl.tensor,
    book: tl.constexpr,
) -> None:
    """Solve one block of LANES rows in each program, a group [LANES, group_size] at a time."""
    size: tl.constexpr = book.group_size
    groups: tl.constexpr = book.block_size // size
    lane, left = tl.arange(0, LANES)[:, None], tl.program_id(1) * book.block_size
    member = tl.broadcast_to(tl.arange(0, size)[None, :], (LANES, size))
    rows = panel + (tl.program_id(0).to(tl.int64) * LANES + lane) * width + left
    fields, numbered = (
        block_fields(symbols, lane, tl.program_id(1), width, book),
        tl.arange(0, groups)[None, :],
    )

    steps, boosts = tl.zeros((LANES, groups), tl.float32), tl.zeros((LANES, groups), tl.float32)
    for group in range(groups):
        values = saturate(tl.load(rows + group * size + member), book)
        weights = tl.load(column_weights + left + group * size + member)
        step, boost = _fit(values * _signs(values, weights, book), weights, codewords, columns, book)
        steps, boosts = tl.where(numbered == group, step, steps), tl.where(numbered == group, boost, boosts)
    unit = snap(tl.max(steps, 1, keep_dims=True) * (_HEADROOM / (2 * book.top_scale + 1)), book.units)
    tl.store(fields + book.places.scale_unit * LANES, bit_pattern(unit, book.units))
    tl.debug_barrier()  # Feedback overwrites what other threads have been reading.

    for group in range(groups):
        values = saturate(tl.load(rows + group * size + member), book)
        weights = tl.load(column_weights + left + group * size + member)
        step = tl.sum(tl.where(numbered == group, steps, 0.0), 1, keep_dims=True)
        boost = tl.sum(tl.where(numbered == group, boosts, 0.0), 1, keep_dims=True)
        signs = _signs(values, weights, book)
        scale, numbers, sides = _choose_scale(values * signs * boost, weights, step, unit, columns, book)
        _store_group(fields, group, (scale, numbers, sides, signs), book)
        if feeds_back:
            decoded = _spell(numbers, sides, codewords, book) * signs * (unit * (2 * scale + 1))
            tl.store(rows + group * size + member, decoded)
            pass_on(rows, decoded - values, carry + group * size * width, (group + 1) * size, width)
            tl.debug_barrier()  # The next group is read by other threads than those that updated it.


@triton.jit
def _signs(values: tl.tensor, weights: tl.tensor, book: tl.constexpr) -> tl.tensor:
    signs = tl.where(values < 0, -1.0 if book.sign_bits else 1.0, 1.0)
    if book.sign_bits == _RUN - 1:
        runs: tl.constexpr = book.group_size // _RUN
        is_odd = tl.sum((values < 0).to(tl.int32).reshape(LANES, runs, _RUN), 2, keep_dims=True) % 2 == 1
        cheapest = tl.argmin((tl.abs(values) * weights).reshape(LANES, runs, _RUN), 2, keep_dims=True)
        is_wrong = is_odd & (cheapest == tl.arange(0, _RUN)[None, None, :])
        signs = tl.where(is_wrong.reshape(LANES, book.group_size), -signs, signs)
    return signs


@triton.jit
def _nearest(
    targets: tl.tensor, weights: tl.tensor, step: tl.tensor, columns: tl.tensor, book: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return each word's least error, and the number of the codeword that has it. Both are [LANES, words]."""
    words: tl.constexpr = book.group_size // book.width
    terms = tl.join(step * step * weights, -2 * step * weights * targets)
    if 2 * book.width < _DEPTH:
        terms = tl.join(terms, tl.zeros_like(terms))
    terms = terms.reshape(LANES * words, _DEPTH)
    chunk = columns + tl.arange(0, _DEPTH)[:, None] * book.count + tl.arange(0, _CHUNK)[None, :]
    least, numbers = tl.full((LANES * words,), _INFINITY, tl.float32), tl.zeros((LANES * words,), tl.int32)
    for first in range(0, book.count, _CHUNK):
        # Tensor cores would round the operands to ten bits.
        scores = tl.dot(terms, tl.load(chunk + first), input_precision="ieee")
        own, place = tl.min(scores, 1, return_indices=True)
        numbers, least = tl.where(own < least, first + place, numbers), tl.minimum(own, least)
    energy = tl.sum((weights * targets * targets).reshape(LANES, words, book.width), 2)
    return least.reshape(LANES, words) + energy, numbers.reshape(LANES, words)


@triton.jit
def _search_group(
    targets: tl.tensor, weights: tl.tensor, step: tl.tensor, columns: tl.tensor, book: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the group's error, each word's codeword, and 1 for each word that has SHIFT subtracted."""
    words: tl.constexpr = book.group_size // book.width
    errors = tl.full((LANES, words), _INFINITY, tl.float32)
    numbers, sides = tl.zeros((LANES, words), tl.int32), tl.zeros((LANES, words), tl.int32)
    for side in range(1 if book.sign_bits else 2):
        own, found = _nearest(targets - step * _shift(side, book), weights, step, columns, book)
        if book.sign_span == _RUN:
            is_better = own < errors
        else:
            is_better = tl.sum(own, 1, keep_dims=True) < tl.sum(errors, 1, keep_dims=True)
        errors, numbers = tl.where(is_better, own, errors), tl.where(is_better, found, numbers)
        sides = tl.where(is_better, side, sides)
    return tl.sum(errors, 1, keep_dims=True), numbers, sides


@triton.jit
def _shift(side: tl.tensor, book: tl.constexpr) -> tl.tensor:
    return (1 - 2 * side) * (0.0 if book.sign_bits else _SHIFT)


@triton.jit
def _spell(numbers: tl.tensor, sides: tl.tensor, codewords: tl.tensor, book: tl.constexpr) -> tl.tensor:
    entries = tl.load(codewords + numbers[:, :, None] * book.width + tl.arange(0, book.width)[None, None, :])
    return (entries + _shift(sides, book)[:, :, None]).reshape(LANES, book.group_size)


@triton.jit
def _fit(
    targets: tl.tensor, weights: tl.tensor, codewords: tl.tensor, columns: tl.tensor, book: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    squares, roots = targets * targets, tl.sqrt_rn(weights)
    spread = tl.div_rn(tl.sum(squares * roots, 1, keep_dims=True), tl.sum(roots, 1, keep_dims=True))
    _, numbers, sides = _search_group(
        targets, weights, tl.sqrt_rn(spread) / book.typical_level, columns, book
    )
    levels = _spell(numbers, sides, codewords, book)
    overlap = tl.sum(weights * levels * targets, 1, keep_dims=True)
    step = tl.maximum(tl.div_rn(overlap, tl.sum(weights * levels * levels, 1, keep_dims=True)), 0.0)
    kept = step * overlap
    lost = tl.sum(squares * weights, 1, keep_dims=True) / tl.where(kept > 0, kept, _INFINITY) - 1
    boost = tl.minimum(tl.maximum(1 + book.restored * lost, 1.0), _LARGEST_BOOST)
    return step * boost, boost


@triton.jit
def _choose_scale(
    targets: tl.tensor,
    weights: tl.tensor,
    step: tl.tensor,
    unit: tl.tensor,
    columns: tl.tensor,
    book: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    words: tl.constexpr = book.group_size // book.width
    first = snap((tl.div_rn(step, tl.where(unit > 0, unit, 1.0)) - book.trials) * 0.5, book.firsts)
    best, least = first, tl.full((LANES, 1), _INFINITY, tl.float32)
    numbers, sides = tl.zeros((LANES, words), tl.int32), tl.zeros((LANES, words), tl.int32)
    for trial in range(book.trials):
        scale = first + trial
        error, found, shifted = _search_group(targets, weights, unit * (2 * scale + 1), columns, book)
        is_better = error < least
        best, least = tl.where(is_better, scale, best), tl.minimum(error, least)
        numbers, sides = tl.where(is_better, found, numbers), tl.where(is_better, shifted, sides)
    return best, numbers, sides


@triton.jit
def _store_group(fields: tl.tensor, group: tl.tensor, chosen: tl.tuple, book: tl.constexpr) -> None:
    scale, numbers, sides, signs = chosen
    words: tl.constexpr = book.group_size // book.width
    spans: tl.constexpr = book.group_size // book.sign_span
    if book.sign_bits:
        bits = (signs < 0).to(tl.int32).reshape(LANES, spans, _RUN) << tl.arange(0, _RUN)[None, None, :]
        offsets = tl.sum(bits, 2)  # The packer leaves out an eighth that is not stored.
    else:
        offsets = tl.max(sides.reshape(LANES, spans, words // spans), 2)
    tl.store(fields + (book.places.scales + group) * LANES, scale.to(tl.int16))
    word, span = group * words + tl.arange(0, words)[None, :], group * spans + tl.arange(0, spans)[None, :]
    tl.store(fields + (book.places.codes + word) * LANES, numbers.to(tl.int16))
    tl.store(fields + (book.places.offsets + span) * LANES, offsets.to(tl.int16))
