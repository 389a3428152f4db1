"""How runtimes round a quantized matrix's inputs and the KV cache, simulated in float32."""

import torch
from torch import Tensor

from quantfleet_kernels.formats import E2M1, E4M3, SYMMETRIC_INT8, TILE, Grid

_NVFP4_GROUP = 16


def _snap(values: Tensor, grid: Grid) -> Tensor:
    values = values.clamp(grid.low, grid.high)
    spacing = (values.abs().log2().floor().exp2() * grid.relative_spacing).clamp(min=grid.finest_spacing)
    return (values / spacing).round() * spacing


def _rounded(values: Tensor, steps: Tensor, grid: Grid) -> Tensor:
    return _snap(values / torch.where(steps > 0, steps, 1), grid) * steps


def _under_its_peak(inputs: Tensor, grid: Grid) -> Tensor:
    return _rounded(inputs, inputs.abs().amax(dim=-1, keepdim=True) / grid.high, grid)


def round_to_fp8(inputs: Tensor) -> Tensor:
    """inputs: [..., columns]. Each token has a scale of its own."""
    return _under_its_peak(inputs, E4M3)


def round_to_fp8_groups(inputs: Tensor) -> Tensor:
    """inputs: [..., columns], a multiple of TILE. A token has a scale for each tile that it meets."""
    return _under_its_peak(inputs.unflatten(-1, (-1, TILE)), E4M3).flatten(-2)


def round_to_int8(inputs: Tensor) -> Tensor:
    """inputs: [..., columns]. Each token has a scale of its own."""
    return _under_its_peak(inputs, SYMMETRIC_INT8)


def round_to_fp8_cache(states: Tensor, scale: float) -> Tensor:
    """Keys or values, of any shape. What is beyond the calibrated scale saturates."""
    return _snap(states / scale, E4M3) * scale


def round_to_nvfp4(inputs: Tensor, tensor_scale: float) -> Tensor:
    """inputs: [..., columns], a multiple of 16. What is beyond the calibrated tensor_scale saturates."""
    groups = inputs.unflatten(-1, (-1, _NVFP4_GROUP))
    scales = _snap(groups.abs().amax(dim=-1, keepdim=True) / (E2M1.high * tensor_scale), E4M3)
    return _rounded(groups, scales * tensor_scale, E2M1).flatten(-2)
