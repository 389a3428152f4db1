"""AWQ's search: scale a matrix's columns up where its inputs are strong, and the inputs down to match."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

# If rounding errors were independent and followed each group's spread, a half would be best.
_EXPONENTS = (0.0, 0.2, 0.35, 0.5, 0.65)
_LEAST_SHARE = 1e-4  # Of the median, so that a dead column or weight gets a finite scale.


class Consumer(NamedTuple):
    rows: Floats  # [rows, columns]: a sample of the matrix.
    share: float  # How many of the matrix's rows each of these stands for.
    importance: Floats  # [columns]
    round_trip: Callable[[Floats, Floats], Floats]  # From rows and importance to the rows as decoded.


def _by_channel(values: Floats, channels: NDArray[np.int64]) -> NDArray[np.float64]:
    totals = np.bincount(channels, values).astype(np.float64)
    positive = totals[totals > 0]
    return np.maximum(totals, _LEAST_SHARE * np.median(positive)) if positive.size else totals + 1


def _error(consumer: Consumer, scales: Floats) -> float:
    decoded = consumer.round_trip(consumer.rows * scales, consumer.importance / scales**2) / scales
    squares = np.square(decoded - consumer.rows, dtype=np.float64).sum(axis=0)
    return consumer.share * float((squares * consumer.importance).sum())


def search_scales(consumers: Sequence[Consumer], channels: NDArray[np.int64], limit: float) -> Floats:
    """Return a scale for each channel, within a factor of limit of one.

    channels: [columns], the producer's output behind each column. Grouped queries repeat them.
    """
    inputs = _by_channel(np.sum([each.importance for each in consumers], axis=0), channels)
    weights = np.sum([each.share * np.square(each.rows).sum(axis=0) for each in consumers], axis=0)
    ratios = np.sqrt(inputs / _by_channel(weights, channels))
    ratios /= np.median(ratios)
    trials = [np.clip(ratios**exponent, 1 / limit, limit).astype(np.float32) for exponent in _EXPONENTS]
    return min(trials, key=lambda scales: sum(_error(each, scales[channels]) for each in consumers))
