"""Copies a weights file into the store as hashed pieces of tensors, checking it on the way."""

import hashlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import numpy as np
from pydantic import Field

from cluster.blobs import Blob, Blobs
from cluster.errors import InputError
from cluster.outputs import Context, Output
from workers.prefetch import read_ahead
from workers.sources.files import check_unchanged, range_reader
from workers.sources.source import RemoteFile
from workers.tensors import (
    FLOAT_TYPES,
    StoredTensor,
    TensorEntry,
    TensorFile,
    decode,
    piece_rows,
    stored_bytes,
)

_READ_BYTES = 64 * 2**20


class IngestedFile(TensorFile):
    peaks: dict[str, float]  # The largest magnitude in each float tensor.


def _peak(data: memoryview, type_name: str) -> float:
    """Without the sign bit, floats order as integers do, and NaN and infinity come last."""
    bits = np.frombuffer(data, "<u4" if type_name == "F32" else "<u2")
    largest = (bits & (np.iinfo(bits.dtype).max >> 1)).max()
    return float(decode(largest.tobytes(), type_name, 1)[0, 0])


class _Stream:
    """Reads a file once from start to end, in large requests, hashing all of it."""

    def __init__(self, file: RemoteFile) -> None:
        self._file, self._digest = file, hashlib.sha256()
        self._chunks = read_ahead(self._read_chunks())
        self._held, self._position = memoryview(b""), 0

    def _read_chunks(self) -> Iterator[bytes]:
        read = range_reader(self._file.location)
        for start in range(0, self._file.size, _READ_BYTES):
            chunk = read(start, min(_READ_BYTES, self._file.size - start))
            self._digest.update(chunk)
            yield chunk

    def _advance(self, count: int) -> Iterator[memoryview]:
        while count:
            self._held = self._held or memoryview(next(self._chunks, b""))
            if not self._held:
                raise InputError(f"{self._file.name} ends early. Download or copy it again.")
            part, self._held = self._held[:count], self._held[count:]
            count, self._position = count - len(part), self._position + len(part)
            yield part

    def skip_to(self, position: int) -> None:
        for _ in self._advance(position - self._position):
            pass

    def take(self, count: int) -> memoryview:
        parts = list(self._advance(count))
        return parts[0] if len(parts) == 1 else memoryview(b"".join(parts))

    def sha256(self) -> str:
        self.skip_to(self._file.size)
        return self._digest.hexdigest()


class Ingest(Output):
    stage = "ingest"

    identity: str
    tensors: tuple[TensorEntry, ...]  # In file order.
    # Left out of the key, so that a new commit with the same weights is not read again.
    file: RemoteFile = Field(exclude=True)

    @classmethod
    def build(cls, batch: Sequence[Self], context: Context) -> Iterator[tuple[Self, IngestedFile]]:
        for output in batch:
            yield output, output._copy(context.blobs)

    def _copy(self, blobs: Blobs) -> IngestedFile:
        check_unchanged(self.file)
        stream = _Stream(self.file)
        peaks: dict[str, float] = {}
        tensors = {}
        with ThreadPoolExecutor(1 if blobs.store.is_local else 8) as pool:
            for entry in self.tensors:
                stream.skip_to(entry.offset)
                sizes = [
                    stored_bytes(entry.type, (rows, entry.shape[-1])) for rows in piece_rows(entry.shape)
                ]
                pieces: list[Blob] = []
                for start in range(0, len(sizes), 8):
                    parts = [stream.take(size) for size in sizes[start : start + 8]]
                    for part in parts if entry.type in FLOAT_TYPES else []:
                        peaks[entry.name] = max(self._finite_peak(part, entry), peaks.get(entry.name, 0))
                    pieces += pool.map(blobs.put, parts)
                tensors[entry.name] = StoredTensor(type=entry.type, shape=entry.shape, pieces=tuple(pieces))
        sha256 = stream.sha256()
        check_unchanged(self.file)
        if self.file.sha256 not in (None, sha256):
            raise InputError(
                f"{self.file.name} is damaged: its SHA-256 is not the one that the Hub gives. "
                "If it is in the Hub's local cache, remove it there. Then run again."
            )
        return IngestedFile(sha256=sha256, size=self.file.size, tensors=tensors, peaks=peaks)

    def _finite_peak(self, data: memoryview, entry: TensorEntry) -> float:
        peak = _peak(data, entry.type)
        if not np.isfinite(peak):
            raise InputError(
                f"{entry.name} in {self.file.name} holds infinite or NaN values. "
                "The weights are damaged: copy them again, or go back to a sound checkpoint."
            )
        return peak
