"""Reads loaded layers back as float32, with vLLM's own unpacking."""

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import dequantize_to_dtype
from vllm.model_executor.layers.quantization.utils.quant_utils import unpack_quantized_values_into_int32
from vllm.scalar_type import scalar_types


def decode_integers(packed: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    """packed: [..., N, K / 8]. scale: [..., N, groups]. zero_point: [..., N / 8, groups]."""
    codes = unpack_quantized_values_into_int32(packed, scalar_types.uint4, packed.ndim - 1)
    groups = codes.unflatten(-1, (scale.shape[-1], -1))
    if zero_point is None:
        groups = groups - scalar_types.uint4b8.bias
    else:
        zeros = unpack_quantized_values_into_int32(zero_point, scalar_types.uint4, packed.ndim - 2)
        groups = groups - zeros[..., : scale.shape[-2], :, None]
    return (groups * scale.float()[..., None]).flatten(-2)


def decode_nvfp4(packed: Tensor, block_scale: Tensor, multiplier: Tensor) -> Tensor:
    """packed: [N, K / 2] with one multiplier, or [E, N, K / 2] with one for each expert."""
    return dequantize_to_dtype(packed, block_scale, multiplier, torch.float32, swizzle=False)


def decode_matrix(tensors: dict[str, Tensor]) -> Tensor:
    """`tensors` are those of one matrix in any scheme, by the names that a linear layer gives them."""
    codes = tensors["weight_packed" if "weight_packed" in tensors else "weight"]
    if codes.dtype == torch.int32:
        return decode_integers(codes, tensors["weight_scale"], tensors.get("weight_zero_point"))
    if codes.dtype == torch.uint8:
        is_modelopt = "weight_scale_2" in tensors
        multipliers = tensors["weight_scale_2"] if is_modelopt else 1 / tensors["weight_global_scale"]
        # The audit has shown that the parts of a fused layer agree.
        first = multipliers.reshape(*codes.shape[:-2], -1)[..., 0]
        return decode_nvfp4(codes, tensors["weight_scale"], first)
    return codes.float() * tensors.get("weight_scale", 1)


def is_nvfp4(layer: nn.Module) -> bool:
    names = (name for name, _ in layer.named_parameters(recurse=False))
    return any(name.endswith(("weight_global_scale", "weight_scale_2")) for name in names)


def has_weight_only_nvfp4(layer: nn.Module) -> bool:
    method = getattr(layer, "quant_method", None)
    if hasattr(method, "spec"):  # ModelOpt's linear layers.
        return getattr(method, "akey", None) is None
    return getattr(method, "use_a16", False)
