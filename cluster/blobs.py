"""Bytes named by their SHA-256, and checked against it on every read."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field

from cluster import settings
from cluster.documents import Value, sha256_hex
from cluster.errors import DamagedBlob, MissingKey
from cluster.node_cache import NodeCache
from cluster.store import Store
from cluster.store.base import Chunks
from cluster.store.folder import explain_disk_errors, scratch_file

BLOBS = "blobs"
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


def blob_key(sha256: str) -> str:
    return f"{BLOBS}/{sha256[:2]}/{sha256}"


class Blob(Value):
    sha256: Sha256
    size: int

    @classmethod
    def of(cls, data: bytes | memoryview) -> Self:
        return cls(sha256=sha256_hex(data), size=len(data))

    @property
    def key(self) -> str:
        return blob_key(self.sha256)


class Span(Value):
    """A run of bytes inside a large blob, with a digest of its own so that it can be read alone."""

    file: Blob
    offset: int
    size: int
    sha256: Sha256


class Blobs:
    def __init__(self, store: Store, *, node_cache: bool = True) -> None:
        self.store = store
        self._cache = None
        if node_cache and not store.is_local:
            limit = settings.size("QUANTFLEET_CACHE_SIZE", "20GB")
            self._cache = NodeCache(settings.cache_folder(), limit)

    def has(self, blob: Blob) -> bool:
        entry = self.store.stat(blob.key)
        return entry is not None and entry.size == blob.size

    def _needs_writing(self, blob: Blob) -> bool:
        # Writing again repairs a damaged copy, but is not worth an upload.
        return self.store.is_local or not self.has(blob)

    def put(self, data: bytes | memoryview) -> Blob:
        blob = Blob.of(data)
        if self._needs_writing(blob):
            self.store.write(blob.key, [data], durable=False)
        if self._cache:
            self._cache.put(blob.sha256, data)
        return blob

    def put_stream(self, chunks: Chunks) -> Blob:
        """Store more than should be held in memory."""
        digest = hashlib.sha256()
        with scratch_file(self.store.scratch_folder()) as path:
            with path.open("wb") as file:
                for chunk in chunks:
                    digest.update(chunk)
                    file.write(chunk)
            blob = Blob(sha256=digest.hexdigest(), size=path.stat().st_size)
            if self._needs_writing(blob):
                self.store.adopt(blob.key, path)
        return blob

    def get(self, wanted: Blob | Span) -> bytes:
        if self._cache and (data := self._cache.get(wanted.sha256)) and sha256_hex(data) == wanted.sha256:
            return data
        file, offset = (wanted.file, wanted.offset) if isinstance(wanted, Span) else (wanted, 0)
        with suppress(MissingKey):
            for _ in range(2):  # The first copy may have been damaged on the way.
                data = self.store.read(file.key, offset, wanted.size)
                if sha256_hex(data) == wanted.sha256:
                    if self._cache:
                        self._cache.put(wanted.sha256, data)
                    return data
        raise self._discard(file)

    def stream(self, blob: Blob) -> Iterator[bytes]:
        """Yield a large blob in chunks. Damage raises after the last, so an atomic write of them is safe."""
        digest = hashlib.sha256()
        with suppress(MissingKey):
            for chunk in self.store.stream(blob.key, blob.size):
                digest.update(chunk)
                yield chunk
        if digest.hexdigest() != blob.sha256:
            raise self._discard(blob)

    def place(self, blob: Blob, path: Path) -> None:
        """Make a blob readable at a path, for another program."""
        path.parent.mkdir(parents=True, exist_ok=True)
        if self.store.is_local:
            for _ in self.stream(blob):  # Checks it.
                pass
            path.symlink_to(self.store.locate(blob.key))
            return
        with explain_disk_errors(path), path.open("wb") as file:
            file.writelines(self.stream(blob))

    def _discard(self, blob: Blob) -> DamagedBlob:
        """Remove a bad copy, so that the cache sees the result as missing and makes it again."""
        self.store.delete(blob.key)
        return DamagedBlob(blob.sha256)
