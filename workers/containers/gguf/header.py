"""Writes and reads GGUF headers in memory.

The `gguf` package's reader and writer need a whole local file. Ours are in a store, read by range, and
planned to the byte before they exist.
"""

import struct
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFWriter
from gguf import GGUFValueType as Kind

from cluster.errors import InputError
from workers.tensors import TensorEntry, TensorInfo, stored_bytes

MAGIC = b"GGUF"
ALIGNMENT = 32
MAX_HEADER_BYTES = 128 * 2**20
_MAX_DIMENSIONS = 4
_CODES = GGUFWriter._simple_value_packing  # The struct code of each kind of number.
_USUAL_KINDS = {bool: Kind.BOOL, int: Kind.UINT32, float: Kind.FLOAT32, str: Kind.STRING}


@dataclass(frozen=True)
class Typed:
    """A value, or a list of them, of a kind other than the usual one for its Python type."""

    kind: Kind
    value: Any


Metadata = dict[str, bool | int | float | str | list[str] | Typed | bytes]  # Bytes are from `pack_value`.


def padding(size: int, alignment: int = ALIGNMENT) -> int:
    return -size % alignment


def _pack_values(kind: Kind, values: list[Any]) -> bytes:
    if kind == Kind.STRING:
        encoded = (value.encode(errors="surrogateescape") for value in values)
        return b"".join([len(text).to_bytes(8, "little") + text for text in encoded])
    return struct.pack(f"<{len(values)}{_CODES[kind]}", *values)


def pack_value(field: Any) -> bytes:
    if isinstance(field, bytes):
        return field
    value = field.value if isinstance(field, Typed) else field
    is_list = isinstance(value, list)
    kind = field.kind if isinstance(field, Typed) else Kind.STRING if is_list else _USUAL_KINDS[type(value)]
    lead = struct.pack("<IIQ", Kind.ARRAY, kind, len(value)) if is_list else struct.pack("<I", kind)
    return lead + _pack_values(kind, value if is_list else [value])


def header_parts(metadata: Metadata, tensors: Iterable[TensorInfo]) -> tuple[bytes, ...]:
    """Everything before the first tensor. Each tensor then follows in order, padded to ALIGNMENT."""
    table, offset = [], 0
    for name, type_name, shape in tensors:
        layout = f"<I{len(shape)}QIQ"
        fields = struct.pack(layout, len(shape), *reversed(shape), GGMLQuantizationType[type_name], offset)
        table.append(_pack_values(Kind.STRING, [name]) + fields)
        size = stored_bytes(type_name, shape)
        offset += size + padding(size)
    parts = [MAGIC + struct.pack("<IQQ", 3, len(table), len(metadata))]
    for key, field in metadata.items():
        try:
            parts += _pack_values(Kind.STRING, [key]), pack_value(field)
        except (struct.error, OverflowError) as error:
            raise InputError(
                f"A GGUF cannot hold this model's {key} ({error}). Correct its config."
            ) from None
    parts.append(b"".join(table))
    return *parts, bytes(padding(sum(map(len, parts))))


def pack_header(metadata: Metadata, tensors: Iterable[TensorInfo]) -> bytes:
    return b"".join(header_parts(metadata, tensors))


@dataclass(frozen=True)
class GgufHeader:
    fields: dict[str, Typed]
    tensors: list[TensorEntry]

    @property
    def metadata(self) -> Mapping[str, Any]:
        return {key: field.value for key, field in self.fields.items()}


class _Cursor:
    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read, self._limit = read, min(size, MAX_HEADER_BYTES)
        self._buffer = bytearray()
        self.position = 0

    def take(self, count: int) -> bytearray:
        end = self.position + count
        if end > self._limit:
            raise ValueError(f"its header runs past byte {self._limit:,}")
        if end > (have := len(self._buffer)):
            self._buffer += self._read(have, min(max(end, have + 2**22), self._limit) - have)
        self.position = end
        return self._buffer[end - count : end]

    def number(self, code: str) -> int:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def values(self, kind: Kind, count: int) -> list[Any]:
        if kind == Kind.STRING:
            return [self.take(self.number("Q")).decode(errors="surrogateescape") for _ in range(count)]
        if kind == Kind.ARRAY:
            raise ValueError("it nests arrays, which llama.cpp does not read")
        data = self.take(count * struct.calcsize(_CODES[kind]))
        return list(struct.unpack(f"<{count}{_CODES[kind]}", data))

    def field(self) -> tuple[str, Typed]:
        (key,), kind = self.values(Kind.STRING, 1), Kind(self.number("I"))
        if kind != Kind.ARRAY:
            return key, Typed(kind, self.values(kind, 1)[0])
        kind = Kind(self.number("I"))
        return key, Typed(kind, self.values(kind, self.number("Q")))

    def tensor(self) -> tuple[str, str, tuple[int, ...], int]:
        (name,), dimensions = self.values(Kind.STRING, 1), self.number("I")
        if not 1 <= dimensions <= _MAX_DIMENSIONS:
            raise ValueError(f"{name} has {dimensions} dimensions")
        shape = tuple(reversed(self.values(Kind.UINT64, dimensions)))
        kind = GGMLQuantizationType(self.number("I"))
        if 0 in shape or shape[-1] % GGML_QUANT_SIZES[kind][0]:
            raise ValueError(f"the shape of {name} does not fit {kind.name}")
        return name, kind.name, shape, self.number("Q")


def _parse(cursor: _Cursor, size: int) -> GgufHeader:
    if cursor.take(4) != MAGIC or cursor.number("I") not in (2, 3):
        raise ValueError("it does not begin as a little-endian GGUF file of version 2 or 3")
    tensor_count, field_count = cursor.number("Q"), cursor.number("Q")
    fields = dict(cursor.field() for _ in range(field_count))
    table = [cursor.tensor() for _ in range(tensor_count)]
    alignment = fields["general.alignment"].value if "general.alignment" in fields else ALIGNMENT
    if type(alignment) is not int or alignment < 1:
        raise ValueError("its alignment is not a positive number")
    start = end = cursor.position + padding(cursor.position, alignment)
    tensors = []
    for name, type_name, shape, offset in sorted(table, key=lambda line: line[3]):
        length = stored_bytes(type_name, shape)
        if start + offset < end or start + offset + length > size:
            raise ValueError(f"{name} overlaps another tensor or runs past the file's {size:,} bytes")
        entry = TensorEntry(name=name, type=type_name, shape=shape, offset=start + offset, size=length)
        tensors.append(entry)
        end = entry.offset + length
    if len({tensor.name for tensor in tensors}) != len(tensors):
        raise ValueError("a tensor name appears twice")
    return GgufHeader(fields, tensors)


def read_gguf_header(read: Callable[[int, int], bytes], size: int, where: str) -> GgufHeader:
    """`read` takes a start and a length. Tensors come back in file order."""
    try:
        return _parse(_Cursor(read, size), size)
    except (ValueError, struct.error) as error:
        raise InputError(f"{where} is damaged or incomplete: {error}. Download or copy it again.") from None


def parse_gguf(data: bytes, where: str) -> GgufHeader:
    return read_gguf_header(lambda start, length: data[start : start + length], len(data), where)
