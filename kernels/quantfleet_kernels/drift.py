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
_LEAST_SHARED = 0.5  # Of the variance. Under it, one gain for all channels would add more than it takes away.
_LONGEST_MOVE = 0.5  # Of a row's own length.


class Regression(NamedTuple):
    """Drift is that of the inputs, then that of the residual stream. Either may be left out."""

    panels: list[Panel]  # Of the damped Hessian.
    products: Tensor  # [drift, columns]: the sum of drift times input.
    held_out: Tensor  # [n, drift]
    predicted: Tensor  # [n, drift]: what the fit makes of those tokens.
    of_inputs: int  # How many of the drift's columns are the inputs'.


def stream_gain(gradients: Tensor, at_block: Tensor) -> float | None:
    """What a matrix's outputs are multiplied by as they join the residual stream, if they go straight in.

    Both are [tokens, rows]: the gradients at those outputs, and at the block's, which they came from.
    """
    if gradients.shape != at_block.shape:
        return None
    both = torch.stack([gradients[1:], at_block[1:]]).flatten(1)  # The first token is like no other.
    (own, shared), (_, of_block) = (both @ both.T).tolist()
    return shared / of_block if shared**2 > _LEAST_SHARED * own * of_block else None


def _step(wanted: Tensor, predicted: Tensor) -> float:
    """The multiple of a prediction, from none to all of it, that comes nearest."""
    return float(((wanted * predicted).sum() / predicted.square().sum()).nan_to_num(0).clamp(0, 1))


@torch.no_grad()
def regress(moments: InputMoments) -> Regression | None:
    """Return the fit that best predicts held-out drift, or None if none does. Call it before `factorize`."""
    columns, energy = len(moments.energy), moments.energy
    inputs, drift = moments.drift_sketch.tensor_split([columns], dim=1)
    if not (drift.any() and energy.any()):
        return None
    strips = split_hessian(moments.hessian, torch.arange(columns, device=energy.device))
    of_inputs = moments.input_drift
    judged = slice(of_inputs if drift.shape[1] > of_inputs else 0, None)  # The stream's drift is the larger.
    best, least = None, float(drift[:, judged].square().sum())
    for shrinkage in _SHRINKAGES:
        if (panels := decompose(strips, shrinkage * (energy + energy[energy > 0].median()) / 2)) is None:
            continue
        predicted = solve(panels, inputs) @ moments.drift_products.T
        wanted, found = drift[:, judged], predicted[:, judged]
        if (left := float((wanted - _step(wanted, found) * found).square().sum())) < least:
            best, least = Regression(panels, moments.drift_products, drift, predicted, of_inputs), left
        elif best:
            break
    return best


def moved(rows: Tensor, change: Tensor) -> Tensor:
    """Return rows plus change, which is shortened so that a small row is not lost under others' errors."""
    room, wanted = (torch.linalg.vector_norm(each, dim=-1, keepdim=True) for each in (rows, change))
    return rows + change * torch.where(wanted > _LONGEST_MOVE * room, _LONGEST_MOVE * room / wanted, 1.0)


@torch.no_grad()
def corrected(weight: Tensor, regression: Regression) -> Tensor:
    """Return the weight to round in place of weight, float32 [rows, columns]."""
    split = regression.of_inputs

    def at_outputs(drift: Tensor) -> Tensor:
        lacking = drift[:, :split] @ weight[:, :split].T
        return lacking + drift[:, split:] if drift.shape[1] > split else lacking

    step = _step(at_outputs(regression.held_out), at_outputs(regression.predicted))
    return moved(weight, step * solve(regression.panels, at_outputs(regression.products.T).T))
