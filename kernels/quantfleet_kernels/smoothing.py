"""AWQ's search: scale a matrix's columns up where its inputs are strong, and the inputs down to match."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

# If rounding errors were independent and followed each group's spread, a half would be best.
_EXPONENTS = (0.0, 0.2, 0.35, 0.5, 0.65)
_GENTLE_EXPONENTS = (0.0, 0.15, 0.25, 0.35)
_USUAL_PEAK = 8.0  # Of a few hundred like inputs, the largest square over their mean square.
_LEAST_SHARE = 1e-4  # Of the median, so that a dead column or weight gets a finite scale.


class Consumer(NamedTuple):
    rows: Floats  # [rows, columns]: a sample of the matrix.
    share: float  # How many of the matrix's rows each of these stands for.
    importance: Floats  # [columns]
    round_trip: Callable[[Floats, Floats], Floats]  # From rows and importance to the rows as decoded.
    input_block: int | None = None  # The runtime rounds so many inputs to eight bits under one scale.


def _by_channel(values: Floats, channels: NDArray[np.int64]) -> NDArray[np.float64]:
    totals = np.bincount(channels, values).astype(np.float64)
    positive = totals[totals > 0]
    return np.maximum(totals, _LEAST_SHARE * np.median(positive)) if positive.size else totals + 1


def _input_rounding_error(rows: Floats, importance: Floats, block: int) -> float:
    """One strong input coarsens the step of all the others in its block."""
    energy = importance.reshape(-1, block).astype(np.float64)
    peaks = np.maximum(energy.max(axis=1), _USUAL_PEAK * energy.mean(axis=1))
    weights = np.square(rows, dtype=np.float64).sum(axis=0).reshape(-1, block).sum(axis=1)
    return float(peaks @ weights) / (12 * 127**2)


def _error(consumer: Consumer, scales: Floats) -> float:
    rows, importance = consumer.rows * scales, consumer.importance / scales**2
    squares = np.square(consumer.round_trip(rows, importance) - rows, dtype=np.float64).sum(axis=0)
    of_inputs = _input_rounding_error(rows, importance, consumer.input_block) if consumer.input_block else 0
    return consumer.share * (float((squares * importance).sum()) + of_inputs)


def search_scales(
    consumers: Sequence[Consumer], channels: NDArray[np.int64], limit: float, *, gently: bool = False
) -> Floats:
    """Return a scale for each channel, within a factor of limit of one.

    channels: [columns], the producer's output behind each column. Grouped queries repeat them.
    """
    inputs = _by_channel(np.sum([each.importance for each in consumers], axis=0), channels)
    weights = np.sum([each.share * np.square(each.rows).sum(axis=0) for each in consumers], axis=0)
    ratios = np.sqrt(inputs / _by_channel(weights, channels))
    ratios /= np.median(ratios)
    exponents = _GENTLE_EXPONENTS if gently else _EXPONENTS
    trials = [np.clip(ratios**exponent, 1 / limit, limit).astype(np.float32) for exponent in exponents]
    return min(trials, key=lambda scales: sum(_error(each, scales[channels]) for each in consumers))
