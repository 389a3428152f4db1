"""Finds what vLLM lets through: parameters left unfilled, and fused layers whose scales disagree.

vLLM tracks loading by name, so a fused parameter counts as loaded once any of its parts is. Here
every parameter is overwritten with a mark beforehand, and whatever still bears it was not filled.
"""

from collections.abc import Iterator
from itertools import accumulate

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod

from .weights import has_weight_only_nvfp4, is_nvfp4

# Floats are marked with NaN. Any integer is a valid code, so only a whole row of these counts.
_INTEGER_MARKS = {torch.uint8: 0x9E, torch.int8: -0x62}
_WIDE_INTEGER_MARK = 0x1F0E2D3C
_SHARED_SCALES = ("weight_global_scale", "weight_scale_2", "input_global_scale", "input_scale")
_CACHE_KEYS = ("kv_cache_scheme", "kv_cache_quant_method")
_FUSED_PARTS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_qkv", "in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}


def _required(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
    """Each parameter that the checkpoint must fill: its layer's path, the layer, its name, its data."""
    seen = set()
    for path, layer in model.named_modules():
        if isinstance(method := getattr(layer, "quant_method", None), BaseKVCacheMethod):
            # vLLM has defaults for a KV cache's scales, so only those that the config promises are needed.
            if any(getattr(method.quant_config, key, None) for key in _CACHE_KEYS):
                yield from ((path, layer, name, getattr(layer, name).data) for name in ("k_scale", "v_scale"))
            continue
        for name, parameter in layer.named_parameters(recurse=False):
            unused = name.endswith(("input_scale", "input_global_scale")) and has_weight_only_nvfp4(layer)
            unused |= name.endswith("_weight_shape") and type(layer).__name__.startswith("GptOss")
            if not (unused or id(parameter) in seen or parameter.numel() == 0):
                seen.add(id(parameter))
                yield path, layer, name, parameter.data


def _mark_of(data: Tensor) -> float:
    return torch.nan if data.is_floating_point() else _INTEGER_MARKS.get(data.dtype, _WIDE_INTEGER_MARK)


def mark(model: nn.Module) -> None:
    for _, _, _, data in _required(model):
        data.fill_(_mark_of(data))


def _marked_rows(data: Tensor) -> Tensor:
    marked = data.isnan() if data.is_floating_point() else data == _mark_of(data)
    if data.ndim < 2:
        return marked.reshape(-1)
    return marked.any(-1) if data.is_floating_point() else marked.all(-1)


def _place(path: str, layer: nn.Module, name: str, marked: Tensor) -> str:
    """Say which of the checkpoint's tensors the marked rows stand for."""
    index = marked.nonzero()[:, 0].unique().tolist()
    if name.startswith(("w13_", "w2_")):
        return f"expert {', '.join(map(str, index[:8]))}" + (" and more" if len(index) > 8 else "")
    parts = _FUSED_PARTS.get(path.rpartition(".")[2], ())
    widths = getattr(layer, "output_partition_sizes", ())
    if not parts or len(parts) != len(widths):
        return f"rows {index[0]} to {index[-1]}"
    if len(marked) != len(parts):  # Not one value to a part, but one to a row or to a word of rows.
        starts = accumulate(widths[:-1], initial=0)
        marked = marked[[start * len(marked) // sum(widths) for start in starts]]
    named = dict.fromkeys(part for part, lacking in zip(parts, marked, strict=True) if lacking.any())
    return " and ".join(named) or f"rows {index[0]} to {index[-1]}"


def audit(model: nn.Module) -> list[str]:
    problems = []
    for path, layer, name, data in _required(model):
        marked = _marked_rows(data)
        or_nan = ", or it holds NaN" if data.is_floating_point() else ""
        if marked.all():
            problems.append(f"No tensor filled {path}.{name}{or_nan}.")
        elif marked.any():
            place = _place(path, layer, name, marked)
            problems.append(f"{path}.{name} is only partly filled: nothing came for {place}{or_nan}.")
        elif name.removeprefix("w13_") in _SHARED_SCALES and is_nvfp4(layer):
            groups = data.reshape(-1, data.shape[-1])
            if unequal := (groups != groups[:, :1]).any(-1).nonzero().flatten().tolist():
                expert = f" of expert {unequal[0]}" if name.startswith("w13_") else ""
                values = ", ".join(f"{value:.9g}" for value in groups[unequal[0]].tolist())
                problems.append(
                    f"{path}.{name}{expert} differs between the fused parts ({values}), "
                    "but vLLM applies one value to them all."
                )
    return problems
