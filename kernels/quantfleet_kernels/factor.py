"""From moments to the one factor that serves every format: shrinkage, chosen on held-out tokens."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from quantfleet_kernels.moments import InputMoments
from quantfleet_kernels.panels import Panel, decompose, noise_gain, split_hessian, sweep_order

# Held-out windows resemble the others more than real use does, so they favour too little damping.
# Hence the shrinkages that they choose from start well above zero, and the ridge is set by a formula.
_SHRINKAGES = (0.1, 0.4, 1.6)
_DEFAULT_SHRINKAGE = 0.4  # The least that is tried without held-out tokens.
# The ridge is added to every column's diagonal, since one that is quiet in calibration may not be so in use.
# Its unit is the median energy, and a column's energy is the sum of its squared inputs.
_LEAST_RIDGE, _MOST_RIDGE = 0.2, 1.5
_LOOKUP_RIDGE = 1.0  # Added for an embedding, whose plain error reaches the model too.


@dataclass(frozen=True)
class Factor:
    """A damped Hessian, factorized for the sweep."""

    order: Tensor  # int64 [columns]: the column at each step of the sweep.
    panels: list[Panel]
    shrinkage: float  # The multiple of each column's energy that was added to the Hessian's diagonal.
    sketch: Tensor | None  # [n, columns] in the weight's own order: stands for the held-out tokens.
    lookup_cost: float  # What plain squared error costs, in the units of the sketch.


def _ridge(columns: int, tokens: int) -> float:
    """A sampled Hessian's error grows as the root of its columns over its tokens."""
    return max(_LEAST_RIDGE, _MOST_RIDGE * math.sqrt(columns / max(columns, tokens)))


@torch.no_grad()
def factorize(moments: InputMoments, *, also_looked_up: bool = False) -> Factor | None:
    """Return the factor, or None if the inputs were all zero or not finite. This uses up moments.

    also_looked_up: the weight is a tied embedding, so its rows are inputs of the model as well.
    """
    hessian, moments.hessian = moments.hessian, moments.hessian.new_empty(0, 0)
    if len(hessian) == 0:
        raise ValueError("these moments are empty, or were factorized already.")
    energy = moments.energy
    if not (energy.isfinite().all() and energy.any()):
        return None
    typical = energy[energy > 0].median()
    order = sweep_order(hessian.diagonal())
    strips = split_hessian(hessian.div_(typical), order)
    del hessian

    sketch, lookup_cost = None, 0.0
    if moments.sketch.any() and moments.sketch.square().sum().isfinite():
        sketch = moments.sketch[: moments.held_out_tokens]
        if also_looked_up:
            lookup_cost = _LOOKUP_RIDGE * float(sketch.square().sum(dim=0).median())
    ridge = _ridge(len(energy), moments.tokens) + (_LOOKUP_RIDGE if also_looked_up else 0)
    tokens = None if sketch is None else sketch[:, order]

    best, least_gain = None, math.inf
    for shrinkage in _SHRINKAGES:
        if tokens is None and shrinkage < _DEFAULT_SHRINKAGE:
            continue
        panels = decompose(strips, shrinkage * (energy[order] / typical) + ridge)
        if panels is None:
            continue
        gain = math.inf if tokens is None else noise_gain(panels, tokens)
        if best is not None and not gain < least_gain:
            break
        best, least_gain = Factor(order, panels, shrinkage, sketch, lookup_cost), gain
        if tokens is None:
            break
    return best
