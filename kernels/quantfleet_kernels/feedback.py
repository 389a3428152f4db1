"""Error feedback (GPTQ): each column's rounding error is made up for by the columns still to be rounded."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from quantfleet_kernels.codec import FeedbackCodec
from quantfleet_kernels.encode import codec_for, encode
from quantfleet_kernels.formats import UNSCALED, Format
from quantfleet_kernels.moments import InputMoments
from quantfleet_kernels.panels import Panel, decompose, noise_gain, split_hessian, sweep_order
from quantfleet_kernels.row_scaled import RowCodec

# Held-out windows resemble the others more than real use does, so they favour too little damping.
# Hence the shrinkages that they choose from start well above zero, and the ridge is set by a formula.
_SHRINKAGES = (0.1, 0.4, 1.6)
_DEFAULT_SHRINKAGE = 0.4  # The least that is tried without held-out tokens.
# The ridge is added to every column's diagonal, since one that is quiet in calibration may not be so in use.
# Its unit is the median energy, and a column's energy is the sum of its squared inputs.
_LEAST_RIDGE, _MOST_RIDGE = 0.2, 1.5
_LOOKUP_RIDGE = 1.0  # Added for an embedding, whose plain error reaches the model too.
# A row whose squared error is so many times its own square has about doubled in size. That happens where a
# coarse grid misses a weight on a massive input, and each column that makes up for it adds a larger error.
_RUNAWAY = 3.0


@dataclass(frozen=True)
class Factor:
    """A damped Hessian, factorized for the sweep."""

    order: Tensor  # int64 [columns]: the column at each step of the sweep.
    panels: list[Panel]
    shrinkage: float  # The multiple of each column's energy that was added to the Hessian's diagonal.
    sketch: Tensor | None  # [n, columns] in the weight's own order: stands for the held-out tokens.
    lookup_cost: float  # What plain squared error costs, in the units of the sketch.

    def importance(self) -> NDArray[np.float32]:
        """What each column's squared error costs, in the weight's own order."""
        return torch.cat([panel.importance for panel in self.panels])[self.order.argsort()].cpu().numpy()


def _ridge(columns: int, tokens: int) -> float:
    """A sampled Hessian's error grows as the root of its columns over its tokens."""
    return max(_LEAST_RIDGE, _MOST_RIDGE * math.sqrt(columns / max(columns, tokens)))


@torch.no_grad()
def factorize(moments: InputMoments, *, also_looked_up: bool = False) -> Factor | None:
    """Return the factor that serves every format, or None if the inputs were all zero or not finite.

    This uses up moments. The shrinkage is chosen on their held-out tokens.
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


@torch.no_grad()
def encode_with_feedback(
    weight: Tensor, fmt: Format, factor: Factor, tensor_scale: float = 1.0
) -> NDArray[np.uint8]:
    """Return weight in ggml's layout, uint8 [rows, row_bytes].

    weight: float32 [rows, columns] on the factor's device, finite. Values beyond the format's range saturate.
    tensor_scale: what the decoded values will be multiplied by, for a format that has one.
    """
    rows, columns = len(weight), len(factor.order)
    codec = codec_for(fmt, columns, tensor_scale)
    if not (fmt.takes_feedback and isinstance(codec, FeedbackCodec | RowCodec)):
        raise ValueError(f"{fmt.name} takes no error feedback; use encode().")
    if weight.shape != (rows, columns) or weight.dtype != torch.float32:
        raise ValueError(f"weight must be float32 [rows, {columns}], not {weight.dtype} {[*weight.shape]}.")
    if rows == 0:
        return np.empty((0, fmt.row_bytes(columns)), np.uint8)
    if not torch.stack(weight.aminmax()).isfinite().all():
        raise ValueError(f"weight holds NaN or infinity, which {fmt.name} cannot store.")
    if isinstance(codec, RowCodec):
        return _under_row_scales(weight, codec, factor)
    # Columns that are rounded already hold their error, weight minus decoded. The others hold the weight.
    residuals = weight.new_zeros(rows + -rows % codec.rows_at_once, columns)
    torch.gather(weight, 1, factor.order.expand(rows, columns), out=residuals[:rows])
    residuals.mul_(1 / tensor_scale).clamp_(-codec.largest_value(), codec.largest_value())
    swept, most_errors = [], _RUNAWAY**0.5 * residuals[:rows].norm(dim=1)
    for panel in factor.panels:
        own = residuals[:, panel.columns]
        values = torch.addmm(own, residuals[:, : panel.columns.start], panel.incoming)
        codes, decoded = codec.round(values, panel.carry, panel.importance, factor.order[panel.columns])
        own -= decoded
        swept.append(codes)
    packed = codec.pack(torch.cat(swept, dim=1), factor.order.cpu().numpy())[:rows]
    if (ran_away := residuals[:rows].norm(dim=1) > most_errors).any():
        gpu, own_rows = str(weight.device) if weight.is_cuda else None, weight[ran_away].cpu().numpy()
        packed[ran_away.cpu().numpy()] = encode(own_rows, fmt, factor.importance(), tensor_scale, gpu)
    return packed


def _under_row_scales(weight: Tensor, codec: RowCodec, factor: Factor) -> NDArray[np.uint8]:
    """A row's scale must be known before any column is rounded. The sweep then has only codes to choose."""
    assert codec.fmt.row_scale is not None
    scales = codec.scales(weight.cpu().numpy(), factor.importance())
    codes = UNSCALED[codec.fmt.row_scale.codes]
    return codec.join(encode_with_feedback(weight / weight.new_tensor(scales), codes, factor), scales)


@torch.no_grad()
def held_out_errors(weight: Tensor, decoded: Tensor, factor: Factor) -> NDArray[np.float64]:
    """Estimate each row's squared output error on held-out tokens. Without any, they are 0.

    weight, decoded: float32 [rows, columns] on the factor's device; decoded includes any tensor scale.
    """
    if factor.sketch is None:
        return np.zeros(len(weight))
    difference = decoded - weight
    by_row = (difference @ factor.sketch.T).square_().sum(dim=1)
    if factor.lookup_cost:
        by_row += factor.lookup_cost * difference.square_().sum(dim=1)
    return by_row.cpu().double().numpy()
