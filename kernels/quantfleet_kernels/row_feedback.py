"""Error feedback across rows: outputs that the model uses together can make up for each other's errors.

With H for the inputs and G for the gradients at the outputs, a weight error E costs trace(G E H E^T).
Rows are rounded in bands. Each is an ordinary sweep, whose error moves the targets of the later bands.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from quantfleet_kernels.drift import moved
from quantfleet_kernels.moments import GradientMoments

_BANDS = 8
_SHRINKAGES = (0.3, 1.2, 4.8)
_LEAST_GAIN = 0.03  # Less would not pay for the wider range of the targets that feedback moves.


class RowFactor(NamedTuple):
    order: Tensor  # int64 [runs, width]: the rows of each run, in the order of their rounding.
    carry: Tensor  # float32 [runs, width, width]: row i's target gains [i, j] of row j's error.


def _band_size(width: int) -> int:
    return -(-width // _BANDS)


@torch.no_grad()
def factorize_rows(moments: GradientMoments, row_sizes: NDArray[np.float32]) -> RowFactor | None:
    """Return the feedback that does best on held-out gradients, or None if they favour having none.

    row_sizes: [rows], each row's root mean square, which its rounding error follows.
    """
    runs, width, _ = moments.products.shape
    diagonal = moments.products.diagonal(dim1=1, dim2=2)
    noise = diagonal.new_tensor(row_sizes).square().view(runs, width)
    order = (diagonal * noise).argsort(dim=1, descending=True, stable=True)
    noise, diagonal = noise.gather(1, order), diagonal.gather(1, order)
    trained, held_out = (
        each.take_along_dim(order[:, :, None], 1).take_along_dim(order[:, None, :], 2)
        for each in (moments.products, moments.held_out)
    )
    # A run that no gradient reached is then diagonal, and passes nothing on.
    damping = torch.diag_embed((diagonal + diagonal.mean(dim=1, keepdim=True)) / 2 + 1e-30)
    bands = torch.arange(width, device=order.device) // _band_size(width)
    identity = torch.eye(width, device=order.device)

    best, least = None, (1 - _LEAST_GAIN) * float((held_out.diagonal(dim1=1, dim2=2) * noise).sum())
    for shrinkage in _SHRINKAGES:
        flipped, failures = torch.linalg.cholesky_ex((trained + shrinkage * damping).flip(1, 2))
        lower = flipped.flip(1, 2).mT  # G is its transpose times itself.
        carry = torch.linalg.solve_triangular(lower * (bands[:, None] == bands), lower, upper=False)
        carry *= bands[:, None] > bands
        spread = torch.linalg.solve_triangular(carry + identity, identity, upper=False)
        cost = (
            math.inf if failures.any() else float((((held_out @ spread) * spread).sum(dim=1) * noise).sum())
        )
        if cost < least:
            best, least = RowFactor(order, carry), cost
    return best


@torch.no_grad()
def encode_in_bands(
    weight: Tensor, factor: RowFactor, round_rows: Callable[[Tensor], tuple[NDArray[np.uint8], Tensor]]
) -> NDArray[np.uint8]:
    """Return the packed rows of weight, float32 [rows, columns], in their own order.

    round_rows: from any rows to their packed bytes, and what those decode to.
    """
    runs, width = factor.order.shape
    rows = factor.order + width * torch.arange(runs, device=weight.device)[:, None]
    residuals = weight[rows]  # Rows that are rounded already hold their error. The others hold the weight.
    packed = []
    for start in range(0, width, size := _band_size(width)):
        own = residuals[:, start : start + size]
        targets = moved(own, factor.carry[:, start : start + size, :start] @ residuals[:, :start])
        codes, decoded = round_rows(targets.flatten(0, 1))
        own -= decoded.view_as(own)
        packed.append(codes.reshape(runs, own.shape[1], -1))
    return np.concatenate(packed, axis=1).reshape(len(weight), -1)[rows.flatten().argsort().cpu().numpy()]
