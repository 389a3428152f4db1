"""Importance of any magnitude, turned into weights that the float32 scale search can sum safely."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantfleet_kernels.formats import Format
from quantfleet_kernels.jit import read_only

_LEAST_SHARE = 1e-6  # Of the largest, so that a column with no input in calibration still counts a little.


class Weighting(NamedTuple):
    columns: NDArray[np.float32]  # [blocks, block_size]: positive, and summing to one in each group.
    groups: NDArray[np.float32]  # [blocks, groups per block]: positive, and summing to one in each block.


def normalize_importance(importance: NDArray[np.float32], fmt: Format) -> Weighting:
    """Normalize importance [columns], which is not negative. Where all of it is zero, weights are even."""
    assert fmt.grids is not None
    group_size = fmt.grids.group_size
    grouped = importance.astype(np.float64).reshape(-1, fmt.block_size // group_size, group_size)
    return Weighting(_shares(grouped).reshape(-1, fmt.block_size), _shares(grouped.sum(axis=-1)))


def _shares(amounts: NDArray[np.float64]) -> NDArray[np.float32]:
    largest = amounts.max(axis=-1, keepdims=True)
    relative = np.maximum(amounts / np.where(largest > 0, largest, 1), _LEAST_SHARE)
    return read_only((relative / relative.sum(axis=-1, keepdims=True)).astype(np.float32))
