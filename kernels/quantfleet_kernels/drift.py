"""Makes up for earlier matrices' errors, which have moved a matrix's inputs away from the source's.

What the source's outputs have and ours lack is regressed on the inputs that the matrix will really get, and
the fit is added to its weight before rounding. Most drift is noise, so held-out tokens say how far to go.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from quantfleet_kernels.moments import InputMoments
from quantfleet_kernels.panels import Panel, decompose, solve, split_hessian

_SHRINKAGES = (0.4, 1.6, 6.4, 25.6)
_TRUST = 0.8  # Held-out windows resemble the others more than real use does.
_LONGEST_MOVE = 0.5  # Of a row's own length.


class Regression(NamedTuple):
    """Drift has a column for each input, and then one for each row if the stream's is taken up too."""

    panels: list[Panel]  # Of the damped Hessian.
    products: Tensor  # [drift, columns]: the sum of drift times input.
    held_out: Tensor  # [n, drift]
    predicted: Tensor  # [n, drift]: what the fit makes of those tokens.


def _step(wanted: Tensor, predicted: Tensor) -> float:
    """The multiple of a prediction, from none to all of it, that comes nearest."""
    return float(((wanted * predicted).sum() / predicted.square().sum()).nan_to_num(0).clamp(0, 1))


@torch.no_grad()
def regress(moments: InputMoments) -> Regression | None:
    """Return the fit that best predicts held-out drift, or None if none does. Call it before `factorize`."""
    columns, energy = len(moments.energy), moments.energy
    inputs, drift = moments.sketch, moments.drift_sketch
    if not (drift.any() and energy.any()):
        return None
    strips = split_hessian(moments.hessian, torch.arange(columns, device=energy.device))
    judged = slice(columns if drift.shape[1] > columns else 0, None)  # The stream's drift is the larger.
    best, least = None, float(drift[:, judged].square().sum())
    for shrinkage in _SHRINKAGES:
        if (panels := decompose(strips, shrinkage * (energy + energy[energy > 0].median()) / 2)) is None:
            continue
        predicted = solve(panels, inputs) @ moments.drift_products.T
        wanted, found = drift[:, judged], predicted[:, judged]
        if (left := float((wanted - _step(wanted, found) * found).square().sum())) < least:
            best, least = Regression(panels, moments.drift_products, drift, predicted), left
        elif best:
            break
    return best


def moved(rows: Tensor, change: Tensor) -> Tensor:
    """Return rows plus change, which is shortened so that a small row is not lost under others' errors."""
    room, wanted = (torch.linalg.vector_norm(each, dim=-1, keepdim=True) for each in (rows, change))
    return rows + change * torch.where(wanted > _LONGEST_MOVE * room, _LONGEST_MOVE * room / wanted, 1.0)


@torch.no_grad()
def corrected(weight: Tensor, regression: Regression, stream_gain: float | None) -> Tensor:
    """Return the weight to round in place of weight, float32 [rows, columns].

    stream_gain: what its outputs are multiplied by as they join the residual stream. None if they do not.
    """
    columns = weight.shape[1]

    def at_outputs(drift: Tensor) -> Tensor:
        lacking = drift[:, :columns] @ weight.T
        return lacking + drift[:, columns:] / stream_gain if stream_gain else lacking

    step = _step(at_outputs(regression.held_out), at_outputs(regression.predicted))
    return moved(weight, _TRUST * step * solve(regression.panels, at_outputs(regression.products.T).T))
