"""A weight matrix on a GPU in, ggml's bytes out."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from quantfleet_kernels.cuda.nearest import solve
from quantfleet_kernels.cuda.symbols import to_host
from quantfleet_kernels.encode import encode
from quantfleet_kernels.formats import Format
from quantfleet_kernels.ggml_layout import pack
from quantfleet_kernels.weighting import weigh_columns


def encode_on_device(
    weight: Tensor,
    fmt: Format,
    importance: NDArray[np.float32] | None = None,
    tensor_scale: float = 1.0,
) -> NDArray[np.uint8]:
    """Return weight in ggml's layout, uint8 [rows, row_bytes], searched on the device that holds it.

    The arguments are those of `encode`. So is the error, but not every byte: sums are taken in another
    order, which settles near ties differently. A little over two bytes per weight are held meanwhile,
    on the device and on the host.
    """
    if weight.ndim != 2 or weight.dtype != torch.float32:
        raise ValueError(f"weight must be a float32 matrix, not {weight.dtype} {list(weight.shape)}.")
    weight = weight.detach()
    if fmt.scheme is None or weight.numel() == 0:
        return encode(weight.cpu().numpy(), fmt, importance, tensor_scale)
    rows, columns = weight.shape
    encode(np.empty((0, columns), np.float32), fmt, importance, tensor_scale)  # Checks the other arguments.
    if not torch.stack(weight.aminmax()).isfinite().all():
        raise ValueError(f"weight holds NaN or infinity, which {fmt.name} cannot store.")
    if importance is None or not fmt.uses_importance:
        importance = np.ones(columns, np.float32)
    symbols = solve(weight, fmt, weigh_columns(importance, fmt), float(tensor_scale))
    return pack(to_host(symbols), fmt)[:rows]
