"""Copies a weights file into the store as hashed pieces of tensors, checking it on the way."""

import hashlib
import io
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, islice

import numpy as np
from pydantic import Field

from cluster.errors import InputError
from cluster.outputs import Context, Output
from cluster.packs import Packer
from cluster.parallel import read_ahead
from workers.sources.files import check_unchanged, stream_file
from workers.sources.source import RemoteFile
from workers.tensors import (
    FLOAT_TYPES,
    StoredFile,
    StoredTensor,
    TensorEntry,
    TensorFile,
    decode,
    piece_rows,
    piece_sizes,
)


class IngestedFile(TensorFile):
    peaks: dict[str, float]  # The largest magnitude in each float tensor.


def _peak(data: memoryview, type_name: str) -> float:
    """Without the sign bit, floats order as integers do, and NaN and infinity come last."""
    bits = np.frombuffer(data, "<u4" if type_name == "F32" else "<u2")
    largest = (bits & (np.iinfo(bits.dtype).max >> 1)).max()
    return float(decode(largest.tobytes(), type_name, 1)[0, 0])


def _hashed(chunks: Iterator[bytes], update: Callable[[bytes], None]) -> Iterator[bytes]:
    for chunk in chunks:
        update(chunk)
        yield chunk


class _Stream:
    """Reads a file once from start to end, in large requests, hashing all of it."""

    def __init__(self, file: RemoteFile) -> None:
        self._file, self._digest = file, hashlib.sha256()
        self._chunks = read_ahead(_hashed(stream_file(file), self._digest.update))
        self._held, self._position = memoryview(b""), 0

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


def _pieces(entries: Sequence[TensorEntry], stream: _Stream) -> Iterator[tuple[TensorEntry, memoryview]]:
    for (offset, size), group in groupby(entries, lambda entry: (entry.offset, entry.size)):
        stream.skip_to(offset)
        sharing = list(group)  # More than one, if they are cut from one run.
        run = stream.take(size) if sharing[0].cut else None
        for entry in sharing:
            take = stream.take if run is None else io.BytesIO(entry.take_from(run)).read
            yield from ((entry, memoryview(take(n))) for n in piece_sizes(entry.type, entry.shape))


class FromOutside(Output):
    """Reads a file where the user keeps it. Only the submitter can read a local one."""

    stage = "ingest"
    revision = 2

    identity: str
    # Left out of the key, so that a new commit with the same file is not read again.
    file: RemoteFile = Field(exclude=True)

    def check_read(self, sha256: str) -> None:
        check_unchanged(self.file)
        if self.file.sha256 not in (None, sha256):
            raise InputError(
                f"{self.file.name} is damaged: its SHA-256 is not the one that the Hub gives. "
                "If it is in the Hub's local cache, remove it there. Then run again."
            )


class Attach(FromOutside):
    """A file that rides along unchanged."""

    def make(self, context: Context) -> StoredFile:
        check_unchanged(self.file)
        blob = context.blobs.put_stream(stream_file(self.file))
        self.check_read(blob.sha256)
        return StoredFile.of(blob)


class Ingest(FromOutside):
    tensors: tuple[TensorEntry, ...]  # In file order.

    def make(self, context: Context) -> IngestedFile:
        check_unchanged(self.file)
        stream = _Stream(self.file)
        peaks: dict[str, float] = {}
        with Packer(context.blobs) as packer:
            for entry, part in _pieces(self.tensors, stream):
                if entry.type in FLOAT_TYPES:
                    peaks[entry.name] = max(self._finite_peak(part, entry), peaks.get(entry.name, 0))
                packer.add(part)
            stored = iter(packer.finish())
        tensors = {
            entry.name: StoredTensor(
                type=entry.type, shape=entry.shape, pieces=tuple(islice(stored, len(piece_rows(entry.shape))))
            )
            for entry in self.tensors
        }
        sha256 = stream.sha256()
        self.check_read(sha256)
        return IngestedFile(sha256=sha256, size=self.file.size, tensors=tensors, peaks=peaks)

    def _finite_peak(self, data: memoryview, entry: TensorEntry) -> float:
        peak = _peak(data, entry.type)
        if not np.isfinite(peak):
            raise InputError(
                f"{entry.name} in {self.file.name} holds infinite or NaN values. "
                "The weights are damaged: copy them again, or go back to a sound checkpoint."
            )
        return peak
