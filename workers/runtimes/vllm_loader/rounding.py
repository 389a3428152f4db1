"""What vLLM's kernels do to activations and to the KV cache. It can be left out, to judge weights alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import ref_nvfp4_quant_dequant

_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max
_passed_over: list[torch.Size] | None = None


@contextmanager
def turned_off() -> Iterator[list[torch.Size]]:
    """Yields the shapes of what would have been rounded."""
    global _passed_over
    try:
        yield (_passed_over := [])
    finally:
        _passed_over = None


def _is_left(x: Tensor) -> bool:
    if _passed_over is not None:
        _passed_over.append(x.shape)
    return _passed_over is not None


def _fp8_under(x: Tensor, step: Tensor) -> Tensor:
    return x if _is_left(x) else (x / step).clamp(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn).float() * step


def to_fp8(x: Tensor, group: int | None = None) -> Tensor:
    """Under one scale for each token, or for each group of its columns."""
    groups = x.unflatten(-1, (-1, group or x.shape[-1]))
    peaks = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10 if group else 1 / 512)
    return _fp8_under(groups, peaks / _FP8_MAX).flatten(-2)


def to_int8(x: Tensor) -> Tensor:
    step = x.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 127
    return x if _is_left(x) else (x / step).round() * step


def to_nvfp4(x: Tensor, divisor: Tensor) -> Tensor:
    return x if _is_left(x) else ref_nvfp4_quant_dequant(x.flatten(0, -2), divisor, block_size=16).view_as(x)


def as_cached(attention: Any, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    if not attention.kv_cache_dtype.startswith("fp8"):
        return key, value
    return _fp8_under(key, attention._k_scale), _fp8_under(value, attention._v_scale)
