"""Packed bytes in, float32 on a torch device out. Only the packed bytes cross to a GPU."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from quantfleet_kernels.encode import codec_for
from quantfleet_kernels.formats import Format


def decode(fmt: Format, packed: bytes | NDArray[np.uint8], columns: int, device: torch.device) -> Tensor:
    """Return float32 [rows, columns] of whole packed rows, before any tensor scale. Devices agree exactly."""
    codec = codec_for(fmt, columns)
    flat = packed if isinstance(packed, np.ndarray) else np.frombuffer(packed, np.uint8)
    if flat.size % (row_bytes := fmt.row_bytes(columns)):
        raise ValueError(f"{flat.size} bytes are not whole {fmt.name} rows of {row_bytes} bytes.")
    rows = flat.reshape(-1, row_bytes)
    if len(rows) == 0:
        return torch.empty(0, columns, device=device)
    if device.type == "cpu":
        return torch.from_numpy(codec.decode(rows))
    return codec.decode_tensor(torch.tensor(rows, device=device))


def decode_fields(
    codes: NDArray[np.uint8],
    points: Sequence[float] | NDArray[np.float32],
    scales: NDArray[np.float32],
    zero_points: NDArray[np.float32] | None,
    device: torch.device,
) -> Tensor:
    """Return (point - zero point) * scale as float32 [rows, columns], from a checkpoint's separate arrays.

    codes: [rows, bytes]. With 16 points a byte holds two codes, the even column's in its low half.
    points: what each of 16 or 256 codes stands for.
    scales, zero_points: [down, across], one for each tile of an even division of the matrix.
    """
    patterns = torch.tensor(codes, device=device)
    if len(points) == 16:
        patterns = torch.stack([patterns & 15, patterns >> 4], dim=-1).flatten(1)
    values = torch.tensor(points, dtype=torch.float32, device=device)[patterns.int()]
    down, across = scales.shape
    tiles = values.view(down, len(values) // down, across, -1)
    if zero_points is not None:
        tiles -= torch.tensor(zero_points, device=device)[:, None, :, None]
    tiles *= torch.tensor(scales, device=device)[:, None, :, None]
    return values
