"""What one window carries from block to block, and the bytes that it is stored as."""

import json
import math
from collections.abc import Mapping
from typing import Any, TypedDict

import numpy as np
import torch
from safetensors import numpy as safetensors
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


class State(TypedDict):
    tokens: Tensor  # [1, tokens]
    rows: dict[str, Tensor]  # What each table gave for them, for as long as a block may use it.
    result: Any  # What the last block returned. None before the first.
    shared: dict[str, dict[Any, Any]]  # What blocks wrote into their arguments, as Gemma 4 does its K and V.


def first_state(tokens: Tensor, rows: dict[str, Tensor]) -> State:
    return State(tokens=tokens[None], rows=rows, result=None, shared={})


def floats_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor) and leaf.is_floating_point()]


def with_gradients(state: State) -> State:
    return tree_map_only(Tensor, lambda each: each.detach().requires_grad_(each.is_floating_point()), state)


def pack_tensors(value: Any, *, halved: bool = False) -> bytes:
    """`value` nests tensors and None in tuples, lists and dicts.

    Halved floats are float16 under a power of two, since hidden states outgrow float16's own range.
    """
    arrays: dict[str, np.ndarray] = {}

    def outline(item: Any) -> Any:
        if isinstance(item, Tensor):
            name, item = str(len(arrays)), item.detach()
            if halved and item.dtype == torch.float32 and item.numel():
                peak = float(item.abs().nan_to_num(posinf=0).max())
                arrays[f"{name} scale"] = np.array(scale := 2.0 ** max(math.frexp(peak)[1] - 15, -100))
                item = (item / scale).half()
            arrays[name] = item.cpu().contiguous().numpy()
            return name
        if isinstance(item, Mapping):
            return {"items": [[key, outline(each)] for key, each in item.items()]}
        if isinstance(item, tuple | list):
            return [outline(each) for each in item]
        if item is not None:
            raise TypeError(f"its blocks hand on a {type(item).__name__}, which cannot be stored")
        return None

    text = json.dumps(outline(value)).encode()
    return safetensors.save(arrays | {"outline": np.frombuffer(text, np.uint8)})


def unpack_tensors(data: bytes, device: torch.device) -> Any:
    """Lists come back as tuples."""
    arrays = safetensors.load(data)

    def fill(item: Any) -> Any:
        if isinstance(item, str):
            tensor, scale = torch.tensor(arrays.pop(item), device=device), arrays.get(f"{item} scale")
            return tensor if scale is None else tensor.float() * scale.item()
        if isinstance(item, dict):
            return {key: fill(each) for key, each in item["items"]}
        return None if item is None else tuple(map(fill, item))

    return fill(json.loads(arrays["outline"].tobytes()))
