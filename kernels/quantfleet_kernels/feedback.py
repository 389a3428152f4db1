"""Error feedback (GPTQ): each column's rounding error is made up for by the columns still to be rounded."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from quantfleet_kernels.encode import check_tensor_scale
from quantfleet_kernels.factor import Factor, factorize
from quantfleet_kernels.formats import Format
from quantfleet_kernels.ggml_layout import pack
from quantfleet_kernels.moments import InputMoments
from quantfleet_kernels.search import plan_search
from quantfleet_kernels.simd import LANES
from quantfleet_kernels.sweep import sweep
from quantfleet_kernels.symbols import symbol_places

__all__ = ["Factor", "InputMoments", "encode_with_feedback", "factorize", "held_out_error", "sweep_panel"]


@torch.no_grad()
def encode_with_feedback(
    weight: Tensor, fmt: Format, factor: Factor, tensor_scale: float = 1.0
) -> NDArray[np.uint8]:
    """Return weight in ggml's layout, uint8 [rows, row_bytes].

    weight: float32 [rows, columns] on the factor's device, finite. Values beyond the format's range saturate.
    tensor_scale: what the decoded values will be multiplied by, for a format that has one.
    """
    _check(weight, fmt, factor, tensor_scale)
    rows, columns = weight.shape
    if rows == 0:
        return np.empty((0, fmt.row_bytes(columns)), np.uint8)
    largest = plan_search(fmt, tensor_scale).largest_value
    # Holds weight minus decoded behind the sweep, and the weight itself ahead of it.
    residuals = weight.new_zeros(rows + -rows % LANES, columns)
    torch.gather(weight, 1, factor.order.expand(rows, columns), out=residuals[:rows])
    residuals.mul_(1 / tensor_scale).clamp_(-largest, largest)
    swept = []
    for panel in factor.panels:
        own = residuals[:, panel.columns]
        values = torch.addmm(own, residuals[:, : panel.columns.start], panel.incoming)
        symbols, decoded = sweep_panel(values, panel.carry, panel.importance, fmt, tensor_scale)
        own -= decoded
        swept.append(symbols)
    in_sweep_order = torch.cat(swept, dim=1).cpu().numpy().view(np.uint16)
    places = symbol_places(fmt, factor.order.cpu().numpy())
    in_file_order = in_sweep_order.reshape(len(in_sweep_order), -1, LANES).take(places, axis=1)
    return pack(in_file_order.reshape(in_sweep_order.shape), fmt)[:rows]


def sweep_panel(
    values: Tensor, carry: Tensor, importance: Tensor, fmt: Format, tensor_scale: float
) -> tuple[Tensor, Tensor]:
    """Round a panel from left to right, as if its columns lay in the file in that order.

    values: float32 [tiles * LANES, width], already divided by tensor_scale; width is whole blocks.
    carry: float32 [width, width]. Column j > i loses carry[i, j] times (value - decoded) of column i.
    importance: float32 [width], the weights of the scale search.
    Returns the symbols as int16 [tiles, blocks, SymbolMap.total, LANES], and the decoded values.
    Block units are chosen on reaching a block, and scales on reaching a group, from the values as updated.
    """
    if values.is_cuda:
        from quantfleet_kernels.cuda.sweep import sweep as sweep_on_device  # Only CUDA hosts have Triton.

        return sweep_on_device(values, carry, importance, fmt, tensor_scale)
    arrays = values.cpu().numpy(), carry.cpu().numpy(), importance.cpu().numpy()
    symbols, decoded = sweep(*arrays, fmt, tensor_scale)
    return torch.from_numpy(symbols.view(np.int16)), torch.from_numpy(decoded).to(values.device)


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


def _check(weight: Tensor, fmt: Format, factor: Factor, tensor_scale: float) -> None:
    columns = len(factor.order)
    if not fmt.takes_feedback:
        raise ValueError(f"{fmt.name} takes no error feedback; use encode().")
    if weight.ndim != 2 or weight.dtype != torch.float32 or weight.shape[1] != columns:
        raise ValueError(
            f"weight must be float32 [rows, {columns}], not {weight.dtype} {list(weight.shape)}."
        )
    if columns % fmt.block_size:
        raise ValueError(
            f"weight has {columns} columns, but {fmt.name} needs a multiple of {fmt.block_size}."
        )
    if weight.numel() and not torch.stack(weight.aminmax()).isfinite().all():
        raise ValueError(f"weight holds NaN or infinity, which {fmt.name} cannot store.")
    check_tensor_scale(fmt, tensor_scale)
