"""Tensors as the store holds them: runs of whole rows, each small enough to work on alone."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Self

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize
from pydantic import Field

from cluster.blobs import Blob, Span
from cluster.documents import Shared, Value, digest_of
from cluster.outputs import Context, Ref
from cluster.parallel import map_in_order
from quantfleet_kernels.formats import ALL_FORMATS, FORMATS, VLLM_FORMATS

if TYPE_CHECKING:
    import torch

# Changing this changes how results are stored: raise the revision of every output that holds pieces.
PIECE_ELEMENTS = 2**22
FLOAT_TYPES = ("F32", "F16", "BF16")
ELEMENT_BYTES = {
    **dict.fromkeys(["BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"], 1),
    **dict.fromkeys(["F16", "BF16", "I16", "U16"], 2),
    **dict.fromkeys(["F32", "I32", "U32"], 4),
    **dict.fromkeys(["F64", "I64", "U64"], 8),
}
_INTEGERS = {"I32": "<i4", "I64": "<i8"}

ReadRange = Callable[[int, int], bytes]  # From a start and a length.
TensorInfo = tuple[str, str, tuple[int, ...]]  # Name, type and shape.


class Cut(Value):
    """How a tensor is taken out of a run of bytes that holds it transposed, or mixed with another."""

    run_shape: tuple[int, ...]
    is_transposed: bool
    first_row: int
    row_step: int


class TensorEntry(Value):
    """A tensor's line in a file header. Shapes are in torch's order, and offsets from the file's start."""

    name: str
    type: str
    shape: tuple[int, ...]
    offset: int
    size: int
    cut: Cut | None = Field(default=None, exclude_if=lambda cut: cut is None)

    def take_from(self, run: memoryview) -> memoryview:
        """The tensor's own bytes, in rows. `run` is what lies at its offset."""
        assert self.cut is not None
        array = np.frombuffer(run, f"<u{ELEMENT_BYTES[self.type]}").reshape(self.cut.run_shape)
        rows = (array.T if self.cut.is_transposed else array)[self.cut.first_row :: self.cut.row_step]
        return np.ascontiguousarray(rows[: self.shape[0]]).reshape(-1).view(np.uint8).data


def stored_bytes(type_name: str, shape: tuple[int, ...]) -> int:
    if type_name in ELEMENT_BYTES:
        return math.prod(shape) * ELEMENT_BYTES[type_name]
    if type_name in VLLM_FORMATS:
        return math.prod(shape[:-1]) * VLLM_FORMATS[type_name].row_bytes(shape[-1])
    block_size, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[type_name]]
    return math.prod(shape) // block_size * block_bytes


def piece_rows(shape: tuple[int, ...]) -> list[int]:
    """Rows in each piece. It depends on the shape alone, so two types of one tensor line up."""
    if 0 in shape:
        return []
    rows, step = math.prod(shape[:-1]), max(1, PIECE_ELEMENTS // math.prod(shape[-1:]))
    return [min(step, rows - start) for start in range(0, rows, step)]


def piece_sizes(type_name: str, shape: tuple[int, ...]) -> list[int]:
    return [stored_bytes(type_name, (rows, *shape[-1:])) for rows in piece_rows(shape)]


def decode_with_gguf(data: bytes, type_name: str, columns: int) -> np.ndarray:
    rows = np.frombuffer(data, np.uint8).reshape(-1, stored_bytes(type_name, (columns,)))
    return dequantize(rows, GGMLQuantizationType[type_name])


def decode(data: bytes, type_name: str, columns: int) -> np.ndarray:
    """Rows of float32. The `gguf` package is slow, and decodes only the types that we do not write."""
    if type_name == "BF16":
        return np.left_shift(np.frombuffer(data, "<u2"), 16, dtype=np.uint32).view("<f4").reshape(-1, columns)
    if type_name in _INTEGERS:  # Such as a table from tokens to experts.
        return np.frombuffer(data, _INTEGERS[type_name]).astype(np.float32).reshape(-1, columns)
    if (fmt := ALL_FORMATS.get(type_name)) and not fmt.is_float:
        from quantfleet_kernels.encode import codec_for

        return codec_for(fmt, columns).decode(
            np.frombuffer(data, np.uint8).reshape(-1, fmt.row_bytes(columns))
        )
    return decode_with_gguf(data, type_name, columns)


def row_sizes(rows: np.ndarray) -> np.ndarray:
    """The root mean square of each row, in float32."""
    with np.errstate(over="ignore"):
        return np.sqrt(np.einsum("ij,ij->i", rows, rows) / np.float32(rows.shape[1]))


def can_decode(type_name: str) -> bool:
    try:
        if type_name not in FORMATS:
            decode(bytes(stored_bytes(type_name, (256,))), type_name, 256)
    except (NotImplementedError, KeyError):
        return False
    return True


def into_parts(
    groups: Iterable[Sequence[TensorInfo]], size_of: Callable[[TensorInfo], int], limit: int
) -> list[list[TensorInfo]]:
    """Groups are never cut, so one that is larger than `limit` gets a part to itself."""
    parts: list[list[TensorInfo]] = [[]]
    filled = 0
    for group in groups:
        size = sum(map(size_of, group))
        if parts[-1] and filled + size > limit:
            parts.append([])
            filled = 0
        parts[-1] += group
        filled += size
    return parts


def join_pieces(pieces: Iterator[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """Unlike `np.concatenate`, this never holds the tensor twice."""
    whole, start = np.empty((math.prod(shape[:-1]), math.prod(shape[-1:])), np.float32), 0
    for rows in pieces:
        whole[start : start + len(rows)] = rows
        start += len(rows)
    return whole.reshape(shape)


class StoredTensor(Value):
    type: str
    shape: tuple[int, ...]
    pieces: tuple[Span, ...]

    def equals(self, other: "StoredTensor") -> bool:
        """Wherever their pieces lie."""
        return digest_of(self) == digest_of(other)

    def read_pieces(self, context: Context) -> Iterator[np.ndarray]:
        def read(piece: Span) -> np.ndarray:
            return decode(context.blobs.get(piece), self.type, math.prod(self.shape[-1:]))

        width = min(len(self.pieces) or 1, context.threads)
        return map_in_order(read, self.pieces, width)

    def pieces_on(self, device: "torch.device", context: Context) -> Iterator["torch.Tensor"]:
        """A GPU is sent the stored bytes, and decodes them itself."""
        import torch

        from quantfleet_kernels.decode import decode as decode_on

        if self.type not in ALL_FORMATS:
            return (torch.tensor(rows, device=device) for rows in self.read_pieces(context))
        stored = map_in_order(context.blobs.get, self.pieces, min(len(self.pieces) or 1, context.threads))
        return (
            decode_on(ALL_FORMATS[self.type], data, math.prod(self.shape[-1:]), device) for data in stored
        )

    def read(self, context: Context) -> np.ndarray:
        return join_pieces(self.read_pieces(context), self.shape)

    def raw(self, context: Context) -> bytes:
        return b"".join(map(context.blobs.get, self.pieces))


class Batch(Shared):
    """Tensors of the source that are encoded as one output: a lone one, or one matrix of a run of experts."""

    tensors: tuple[StoredTensor, ...]
    modules: tuple[str, ...]  # Where each one's input is measured.
    inputs: tuple[str, ...]  # Equal for matrices that share a Hessian.
    columns: int
    first_expert: int | None


class TensorFile(Value):
    """A file of tensors that tasks can read one by one: an ingested source, or an export."""

    sha256: str
    size: int
    tensors: dict[str, StoredTensor]


class StoredFile(TensorFile):
    """A file as its parts in the store. Tensors are in the file's order."""

    header: Blob  # Or all of a file that has no tensors.
    gaps: dict[str, int] = {}  # How many zeros come before a tensor.

    @classmethod
    def of(cls, blob: Blob) -> "StoredFile":
        return cls(sha256=blob.sha256, size=blob.size, header=blob, tensors={})

    def chunks(self, context: Context) -> Iterator[bytes]:
        def parts() -> Iterator[bytes | Span]:
            position = self.header.size
            for name, tensor in self.tensors.items():
                yield bytes(gap := self.gaps.get(name, 0))
                yield from tensor.pieces
                position += gap + sum(piece.size for piece in tensor.pieces)
            yield bytes(self.size - position)

        yield from context.blobs.stream(self.header)
        read = context.blobs.get
        yield from map_in_order(lambda part: read(part) if isinstance(part, Span) else part, parts(), 3)

    def hashed(self, context: Context) -> Self:
        digest = hashlib.sha256()
        for chunk in self.chunks(context):
            digest.update(chunk)
        return self.model_copy(update={"sha256": digest.hexdigest()})


def load_file(file: Blob | Ref, context: Context) -> StoredFile:
    return StoredFile.of(file) if isinstance(file, Blob) else context.load(file, StoredFile)
