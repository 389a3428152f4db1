"""Reads a matrix as compressed-tensors, ModelOpt and FP8 keep it. It shares no code with the writer."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from cluster.outputs import Context
from workers.tensors import FLOAT_TYPES, StoredTensor, TensorEntry

if TYPE_CHECKING:
    import torch

WEIGHT_PARTS = (
    "weight",
    "weight_packed",
    "weight_scale",
    "weight_scale_inv",
    "weight_scale_2",
    "weight_global_scale",
    "weight_zero_point",
    "weight_shape",
)
INPUT_PARTS = ("input_scale", "input_global_scale")
_FP8_BLOCK = 128
_INT4 = np.arange(-8, 8, dtype=np.float32)
_INT8 = np.arange(-128, 128, dtype=np.float32)
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def _e4m3_values() -> np.ndarray:
    exponent, mantissa = np.divmod(np.arange(128), 8)
    sizes = np.where(exponent == 0, mantissa / 512, (1 + mantissa / 8) * 2.0 ** (exponent - 7))
    sizes[-1] = np.nan
    return np.concatenate([sizes, -sizes]).astype(np.float32)


_E4M3 = _e4m3_values()
_E8M0 = np.append(np.ldexp(1.0, np.arange(255) - 127), np.nan).astype(np.float32)


def _is_in_blocks(kind: str, shape: tuple[int, ...], tiles: tuple[int, ...]) -> bool:
    """The last tile in each direction may be partial."""
    return kind == "F8_E4M3" and tiles == tuple(-(-size // _FP8_BLOCK) for size in shape)


def unpacked_shape(parts: Mapping[str, TensorEntry], integer_bits: int = 4) -> tuple[int, int] | None:
    """The matrix that a module's tensors stand for, or None if they are not in a form that is read here."""
    codes = parts.get("weight_packed") or parts.get("weight")
    scales = parts.get("weight_scale") or parts.get("weight_scale_inv")
    if not (codes and scales) or len(codes.shape) != 2 or 0 in (*codes.shape, *scales.shape):
        return None
    per_item = {"I32": 32 // integer_bits, "U8": 2, "I8": 1, "F8_E4M3": 1}.get(codes.type)
    if per_item is None or scales.type not in (*FLOAT_TYPES, "F8_E4M3", "U8") or len(scales.shape) > 2:
        return None
    rows, columns = codes.shape[0], codes.shape[1] * per_item
    down, across = (*scales.shape, 1, 1)[:2]
    fits = rows % down == 0 and columns % across == 0 and (down in (1, rows) or rows == down * _FP8_BLOCK)
    fits = fits or _is_in_blocks(codes.type, (rows, columns), (down, across))
    if points := parts.get("weight_zero_point"):
        fits = fits and points.type == codes.type == "I32" and points.shape == (-(-rows // 8), across)
    return (rows, columns) if fits else None


def _values(tensor: StoredTensor, context: Context) -> np.ndarray:
    if (points := {"F8_E4M3": _E4M3, "U8": _E8M0}.get(tensor.type)) is None:
        return tensor.read(context)
    return points[np.frombuffer(tensor.raw(context), np.uint8)].reshape(tensor.shape)


def _bytes(tensor: StoredTensor, context: Context) -> np.ndarray:
    return np.frombuffer(tensor.raw(context), np.uint8).reshape(tensor.shape[0], -1)


def unpack(
    parts: Mapping[str, StoredTensor], context: Context, device: "torch.device | None" = None
) -> "torch.Tensor":
    """`parts` are one module's tensors, by what follows its name. Returns float32 [rows, columns]."""
    import torch

    from quantfleet_kernels.decode import decode_fields

    stored = parts.get("weight_packed") or parts["weight"]
    scales = _values(parts.get("weight_scale") or parts["weight_scale_inv"], context)
    scales = scales.reshape((*scales.shape, 1, 1)[:2])
    if "weight_global_scale" in parts:
        scales = scales / parts["weight_global_scale"].read(context).item()
    if "weight_scale_2" in parts:
        scales = scales * parts["weight_scale_2"].read(context).item()
    zero_points, (down, across) = None, scales.shape
    if words := parts.get("weight_zero_point"):  # Each holds eight rows, from its lowest bits on.
        pairs = _bytes(words, context)
        by_row = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(-1, across, 8).swapaxes(1, 2)
        zero_points = _INT4[by_row.reshape(-1, across)[:down]]
    codes, device = _bytes(stored, context), device or torch.device("cpu")
    has_byte_codes = "weight_shape" in parts and parts["weight_shape"].read(context)[1] == codes.shape[1]
    in_words = _INT8 if has_byte_codes else _INT4
    points = {"F8_E4M3": _E4M3, "U8": _E2M1, "I8": np.roll(_INT8, 128), "I32": in_words}[stored.type]
    if not _is_in_blocks(stored.type, codes.shape, scales.shape):
        return decode_fields(codes, points, scales, zero_points, device)
    whole_tiles = np.pad(codes, [(0, -size % _FP8_BLOCK) for size in codes.shape])
    return decode_fields(whole_tiles, points, scales, None, device)[
        : len(codes), : codes.shape[1]
    ].contiguous()


def packed_parts(tensors: Mapping[str, StoredTensor], name: str) -> dict[str, StoredTensor] | None:
    """The tensors that stand for `name` in a checkpoint, if it is quantized."""
    start = name.removesuffix("weight")
    if start == name or not (f"{start}weight_scale" in tensors or f"{start}weight_scale_inv" in tensors):
        return None
    return {part: tensors[start + part] for part in WEIGHT_PARTS if start + part in tensors}
