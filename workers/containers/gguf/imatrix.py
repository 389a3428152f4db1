"""Importance matrices: each weight's summed squared inputs, in the two forms that llama.cpp uses."""

import io
import math
import struct
from dataclasses import dataclass

import numpy as np

from cluster.errors import InputError
from workers.containers.gguf.header import MAGIC, Metadata, pack_header, padding, parse_gguf

MAX_IMATRIX_BYTES = 2**30
_SUMS, _COUNTS = ".in_sum2", ".counts"


@dataclass(frozen=True)
class Imatrix:
    sums: dict[str, np.ndarray]  # By GGUF weight name: float32 [matrices, columns].
    counts: dict[str, np.ndarray]  # The tokens behind each row of sums: float32 [matrices].
    chunk_count: int
    chunk_size: int
    datasets: tuple[str, ...] = ()

    def importance(self, name: str) -> np.ndarray:
        """Mean squared input of each column. A matrix that no token reached is weighted evenly."""
        counts = self.counts[name][:, None]
        return np.where(counts > 0, self.sums[name] / np.maximum(counts, 1), np.float32(1)).reshape(-1)

    def to_gguf(self) -> bytes:
        metadata: Metadata = {
            "general.type": "imatrix",
            "imatrix.datasets": list(self.datasets) or ["unnamed"],
            "imatrix.chunk_count": self.chunk_count,
            "imatrix.chunk_size": self.chunk_size,
        }
        arrays = {}
        for name in sorted(self.sums):
            arrays[name + _SUMS] = self.sums[name].astype("<f4")
            arrays[name + _COUNTS] = self.counts[name].astype("<f4")[:, None]
        header = pack_header(metadata, [(name, "F32", array.shape) for name, array in arrays.items()])
        return header + b"".join(array.tobytes() + bytes(padding(array.nbytes)) for array in arrays.values())

    def to_legacy(self) -> bytes:
        def text(value: str) -> bytes:
            return struct.pack("<i", len(value.encode())) + value.encode()

        parts = [struct.pack("<i", len(self.sums))]
        for name in sorted(self.sums):
            calls = math.ceil(self.counts[name].max() / self.chunk_size)
            values = (self.importance(name) * calls).astype("<f4")
            parts += [text(name), struct.pack("<ii", calls, len(values)), values.tobytes()]
        return b"".join([*parts, struct.pack("<i", self.chunk_count), text(", ".join(self.datasets))])


def _from_gguf(data: bytes, where: str) -> Imatrix:
    header = parse_gguf(data, where)
    if header.metadata.get("general.type") != "imatrix":
        raise ValueError("it is a GGUF file of another kind")
    arrays = {
        entry.name: np.frombuffer(data, "<f4", entry.size // 4, entry.offset)
        for entry in header.tensors
        if entry.type == "F32"
    }
    sums, counts = {}, {}
    for name in (name.removesuffix(_SUMS) for name in arrays if name.endswith(_SUMS)):
        if name + _COUNTS not in arrays:
            raise ValueError(f"{name} has sums but no counts")
        counts[name] = arrays[name + _COUNTS]
        sums[name] = arrays[name + _SUMS].reshape(len(counts[name]), -1)
    chunks = [header.metadata.get(f"imatrix.chunk_{field}") for field in ("count", "size")]
    if not all(type(number) is int and 0 <= number < 2**31 for number in chunks):
        raise ValueError("it does not say how many chunks it covers")
    return Imatrix(sums, counts, *chunks)  # type: ignore[arg-type]


def _from_legacy(data: bytes) -> Imatrix:
    file = io.BytesIO(data)

    def take(count: int) -> bytes:
        if not 0 <= count <= len(data) - file.tell():
            raise ValueError("it ends in the middle of an entry, or is some other kind of file")
        return file.read(count)

    def number() -> int:
        return int.from_bytes(take(4), "little", signed=True)

    sums, counts = {}, {}
    for _ in range(number()):
        name, calls = take(number()).decode(), number()
        sums[name] = np.frombuffer(take(4 * number()), "<f4")[None]
        counts[name] = np.array([max(calls, 1)], np.float32)
    chunk_count = max(number(), 0) if file.tell() < len(data) else 0
    # This form counts calls, not tokens, which a chunk size of 1 expresses.
    return Imatrix(sums, counts, chunk_count, chunk_size=1)


def parse_imatrix(data: bytes, where: str) -> Imatrix:
    """Read either form, whatever the file is called. Data set names are dropped: they are often paths."""
    try:
        imatrix = _from_gguf(data, where) if data.startswith(MAGIC) else _from_legacy(data)
        if not imatrix.sums:
            raise ValueError("it has no entries")
        for name, sums in imatrix.sums.items():
            arrays = sums, imatrix.counts[name]
            if not all(np.isfinite(array).all() and (array >= 0).all() for array in arrays):
                raise ValueError(f"{name} has negative or non-finite values")
    except ValueError as error:
        raise InputError(
            f"{where} is not a usable importance matrix: {error}. "
            "Make one with `submit imatrix` or llama-imatrix."
        ) from None
    return imatrix
