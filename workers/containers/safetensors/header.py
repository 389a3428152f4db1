"""Writes safetensors headers, and reads them by byte ranges, trusting none of their numbers."""

import json
import math
from collections.abc import Callable, Iterable
from typing import Any

from cluster.errors import InputError
from workers.tensors import ELEMENT_BYTES, TensorEntry, TensorInfo, stored_bytes

MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
MAX_DIMENSIONS = 8
INDEX = "model.safetensors.index.json"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) != len(pairs):
        raise ValueError("a name appears twice")
    return fields


def _entry(name: str, fields: dict[str, Any], base: int) -> TensorEntry:
    shape, (begin, end) = fields["shape"], fields["data_offsets"]
    if len(shape) > MAX_DIMENSIONS or not all(type(n) is int and n >= 0 for n in [*shape, begin, end]):
        raise ValueError(f"{name} has an impossible shape or offset")
    if fields["dtype"] not in ELEMENT_BYTES:
        raise ValueError(f"{name} has the unknown type {fields['dtype']}")
    if math.prod(shape) * ELEMENT_BYTES[fields["dtype"]] != end - begin:
        raise ValueError(f"the size of {name} disagrees with its shape")
    return TensorEntry(name=name, type=fields["dtype"], shape=shape, offset=base + begin, size=end - begin)


def read_safetensors_header(read: Callable[[int, int], bytes], size: int, where: str) -> list[TensorEntry]:
    """Return the tensors in file order. `read` takes a start and a length."""

    def damaged(cause: str) -> InputError:
        return InputError(f"{where} is damaged or incomplete: {cause}. Download or copy it again.")

    start = read(0, min(size, 8))
    if start == b"version ":
        raise InputError(f"{where} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
    length = int.from_bytes(start, "little")
    if length > min(MAX_HEADER_BYTES, size - 8):
        raise damaged(f"it has {size:,} bytes and declares a header of {length:,}")
    try:
        header = json.loads(read(8, length), object_pairs_hook=_without_repeats)
        tensors = ((name, fields) for name, fields in header.items() if name != "__metadata__")
        entries = [_entry(name, fields, 8 + length) for name, fields in tensors]
    except ValueError as error:
        raise damaged(f"its header is not valid ({error})") from None
    except (KeyError, TypeError, AttributeError, RecursionError):
        raise damaged("its header is not a table of tensors") from None
    entries.sort(key=lambda entry: (entry.offset, entry.size))
    end = 8 + length
    for entry in entries:
        if entry.offset != end:
            raise damaged(f"{entry.name} does not start where the tensor before it ends")
        end += entry.size
    if end != size:
        raise damaged(f"it has {size:,} bytes where its header promises {end:,}")
    return entries


def widest_first(tensors: Iterable[TensorInfo]) -> list[TensorInfo]:
    """The format has no padding, so only this order aligns every tensor."""
    return sorted(tensors, key=lambda tensor: -ELEMENT_BYTES[tensor[1]])


def pack_safetensors_header(tensors: Iterable[TensorInfo]) -> bytes:
    """Everything before the first tensor. Each tensor then follows in order."""
    table: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, type_name, shape in tensors:
        begin, end = end, end + stored_bytes(type_name, shape)
        table[name] = {"dtype": type_name, "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
