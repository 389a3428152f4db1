"""Error feedback (GPTQ): each column's rounding error is made up for by the columns still to be rounded."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from quantfleet_kernels.codec import FeedbackCodec
from quantfleet_kernels.encode import codec_for
from quantfleet_kernels.factor import Factor, factorize
from quantfleet_kernels.formats import Format
from quantfleet_kernels.moments import InputMoments

__all__ = ["Factor", "InputMoments", "encode_with_feedback", "factorize", "held_out_error"]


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
    if not (fmt.takes_feedback and isinstance(codec, FeedbackCodec)):
        raise ValueError(f"{fmt.name} takes no error feedback; use encode().")
    if weight.shape != (rows, columns) or weight.dtype != torch.float32:
        raise ValueError(f"weight must be float32 [rows, {columns}], not {weight.dtype} {[*weight.shape]}.")
    if rows == 0:
        return np.empty((0, fmt.row_bytes(columns)), np.uint8)
    if not torch.stack(weight.aminmax()).isfinite().all():
        raise ValueError(f"weight holds NaN or infinity, which {fmt.name} cannot store.")
    # Columns that are rounded already hold their error, weight minus decoded. The others hold the weight.
    residuals = weight.new_zeros(rows + -rows % codec.rows_at_once, columns)
    torch.gather(weight, 1, factor.order.expand(rows, columns), out=residuals[:rows])
    residuals.mul_(1 / tensor_scale).clamp_(-codec.largest_value(), codec.largest_value())
    swept = []
    for panel in factor.panels:
        own = residuals[:, panel.columns]
        values = torch.addmm(own, residuals[:, : panel.columns.start], panel.incoming)
        codes, decoded = codec.round(values, panel.carry, panel.importance)
        own -= decoded
        swept.append(codes)
    return codec.pack(torch.cat(swept, dim=1), factor.order.cpu().numpy())[:rows]


@torch.no_grad()
def held_out_error(weight: Tensor, decoded: Tensor, factor: Factor) -> float:
    """Estimate the squared output error on held-out tokens, or return 0 without any. It adds up over rows.

    weight, decoded: float32 [rows, columns] on the factor's device; decoded includes any tensor scale.
    """
    if factor.sketch is None:
        return 0.0
    difference = decoded - weight
    by_row = (difference @ factor.sketch.T).square_().sum(dim=1)
    if factor.lookup_cost:
        by_row += factor.lookup_cost * difference.square_().sum(dim=1)
    return float(by_row.cpu().double().sum())
