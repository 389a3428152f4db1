"""Reads loaded layers back as float32, with vLLM's own unpacking."""

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import (
    break_fp4_bytes,
    dequantize_to_dtype,
)
from vllm.model_executor.layers.quantization.utils.quant_utils import unpack_quantized_values_into_int32
from vllm.scalar_type import scalar_types

_TILE = 128
_UNSIGNED = {4: scalar_types.uint4b8, 8: scalar_types.uint8b128}
INTEGER_BITS = tuple(_UNSIGNED)


def decode_integers(packed: Tensor, scale: Tensor, zero_point: Tensor | None, bits: int) -> Tensor:
    """packed: [..., N, words]. scale: [..., N, groups]. zero_point: [..., words, groups]."""
    codes = unpack_quantized_values_into_int32(packed, _UNSIGNED[bits], packed.ndim - 1)
    groups = codes.unflatten(-1, (scale.shape[-1], -1))
    if zero_point is None:
        groups = groups - _UNSIGNED[bits].bias
    else:
        zeros = unpack_quantized_values_into_int32(zero_point, _UNSIGNED[bits], packed.ndim - 2)
        groups = groups - zeros[..., : scale.shape[-2], :, None]
    return (groups * scale.float()[..., None]).flatten(-2)


def decode_nvfp4(packed: Tensor, block_scale: Tensor, multiplier: Tensor) -> Tensor:
    """packed: [N, K / 2] with one multiplier, or [E, N, K / 2] with one for each expert."""
    return dequantize_to_dtype(packed, block_scale, multiplier, torch.float32, swizzle=False)


def decode_mxfp4(packed: Tensor, scale: Tensor) -> Tensor:
    groups = break_fp4_bytes(packed.flatten(0, -2), torch.float32).view(*scale.shape, -1)
    return (groups * scale.view(torch.float8_e8m0fnu).float()[..., None]).flatten(-2)


def is_in_tiles(scale: Tensor, codes: Tensor) -> bool:
    return scale.shape[-2:] == tuple(-(-size // _TILE) for size in codes.shape[-2:])


def integer_bits(layer: nn.Module) -> int:
    method = getattr(layer, "scheme", None) or getattr(layer, "quant_method", None)
    return getattr(method, "num_bits", 4)


def decode_matrix(tensors: dict[str, Tensor], bits: int = 4) -> Tensor:
    """`tensors` are one matrix's, by a linear layer's names for them. `bits` are those of packed integers."""
    codes = tensors["weight_packed" if "weight_packed" in tensors else "weight"]
    if codes.dtype == torch.int32:
        return decode_integers(codes, tensors["weight_scale"], tensors.get("weight_zero_point"), bits)
    if codes.dtype == tensors.get("weight_scale", codes).dtype == torch.uint8:
        return decode_mxfp4(codes, tensors["weight_scale"])
    if codes.dtype == torch.uint8:
        is_modelopt = "weight_scale_2" in tensors
        multipliers = tensors["weight_scale_2"] if is_modelopt else 1 / tensors["weight_global_scale"]
        # The audit has shown that the parts of a fused layer agree.
        first = multipliers.reshape(*codes.shape[:-2], -1)[..., 0]
        return decode_nvfp4(codes, tensors["weight_scale"], first)
    scale = tensors.get("weight_scale", torch.ones(1))
    if is_in_tiles(scale, codes):
        scale = scale.repeat_interleave(_TILE, -2).repeat_interleave(_TILE, -1)
        scale = scale[..., : codes.shape[-2], : codes.shape[-1]]
    return codes.float() * scale


def is_nvfp4(layer: nn.Module) -> bool:
    names = (name for name, _ in layer.named_parameters(recurse=False))
    return any(name.endswith(("weight_global_scale", "weight_scale_2")) for name in names)


def has_weight_only_nvfp4(layer: nn.Module) -> bool:
    method = getattr(layer, "quant_method", None)
    if hasattr(method, "spec"):  # ModelOpt's linear layers.
        return getattr(method, "akey", None) is None
    return getattr(method, "use_a16", False)
