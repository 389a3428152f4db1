"""Reads loaded layers back as float32, with vLLM's own unpacking."""

import numpy as np
import torch
from torch import Tensor, nn
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import dequantize_to_dtype
from vllm.model_executor.layers.quantization.utils.quant_utils import unpack_quantized_values_into_int32
from vllm.scalar_type import scalar_types

_CODES = ("weight_packed", "weight")
_SCALES = ("weight_scale", "weight_global_scale", "weight_scale_2", "input_scale", "input_global_scale")
_SIDE_TENSORS = (*_SCALES, "weight_zero_point", "weight_shape")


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


def take_decoded(values: dict[str, Tensor], matrix: str) -> Tensor:
    """Remove from `values` the tensors of the matrix with this prefix, and return it as floats."""
    side = {name: values.pop(matrix + name) for name in _SIDE_TENSORS if matrix + name in values}
    codes = next(values.pop(matrix + name) for name in _CODES if matrix + name in values)
    if codes.dtype == torch.int32:
        return decode_integers(codes, side["weight_scale"], side.get("weight_zero_point"))
    if codes.dtype == torch.uint8:
        multipliers = side["weight_scale_2"] if "weight_scale_2" in side else 1 / side["weight_global_scale"]
        # The audit has shown that the parts of a fused layer agree.
        first = multipliers.reshape(*codes.shape[:-2], -1)[..., 0]
        return decode_nvfp4(codes, side["weight_scale"], first)
    return codes.float() * side.get("weight_scale", 1)


def parameters_of(model: nn.Module) -> dict[str, np.ndarray]:
    """Call before kernels repack anything. A quantized matrix is named as it would be unquantized."""
    found = {}
    seen: set[int] = set()
    for path, layer in model.named_modules():
        own = {name: value for name, value in layer.named_parameters(recurse=False) if id(value) not in seen}
        seen.update(map(id, own.values()))
        if is_cache_scales(layer):
            continue
        values = {name: value.data for name, value in own.items()}
        for matrix in ("", "w13_", "w2_"):
            if f"{matrix}weight_scale" in values:
                values[f"{matrix}weight"] = take_decoded(values, matrix)
        if hasattr(layer, "org_vocab_size") and "weight" in values:
            values["weight"] = values["weight"][: layer.org_vocab_size]  # vLLM pads the vocabulary.
        for name, value in values.items():
            found[f"{path}.{name}".lstrip(".")] = value.float().numpy().copy()
    return found


def is_cache_scales(layer: nn.Module) -> bool:
    """Attention layers hold only the KV cache's scales, for which vLLM has defaults."""
    return isinstance(getattr(layer, "quant_method", None), BaseKVCacheMethod)


def is_nvfp4(layer: nn.Module) -> bool:
    names = (name for name, _ in layer.named_parameters(recurse=False))
    return any(name.endswith(("weight_global_scale", "weight_scale_2")) for name in names)


def has_weight_only_nvfp4(layer: nn.Module) -> bool:
    method = getattr(layer, "quant_method", None)
    if hasattr(method, "spec"):  # ModelOpt's linear layers.
        return getattr(method, "akey", None) is None
    return getattr(method, "use_a16", False)
