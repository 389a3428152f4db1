"""Bytes named by their SHA-256, and checked against it on every read."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field
from pydantic_core import core_schema

from cluster import settings
from cluster.documents import FOR_A_KEY, Value, sha256_hex
from cluster.errors import DamagedBlob, MissingKey
from cluster.node_cache import NodeCache
from cluster.store import Store
from cluster.store.base import Chunks
from cluster.store.folder import scratch_file

BLOBS = "blobs"
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


def blob_key(sha256: str) -> str:
    return f"{BLOBS}/{sha256[:2]}/{sha256}"


class Blob(Value):
    sha256: Sha256
    size: int

    def __hash__(self) -> int:
        return hash(self.sha256)

    @classmethod
    def of(cls, data: bytes | memoryview) -> Self:
        return cls(sha256=sha256_hex(data), size=len(data))

    @property
    def key(self) -> str:
        return blob_key(self.sha256)


@lru_cache(maxsize=4096)
def _pack(sha256: str, size: str) -> Blob:
    return Blob(sha256=sha256, size=int(size))


@dataclass(frozen=True, slots=True)
class Span:
    """A piece of a pack, with a digest of its own. A job has millions, so each is stored as a string."""

    pack: Blob
    offset: int
    size: int
    sha256: str

    @classmethod
    def _parse(cls, value: Any) -> "Span":
        if isinstance(value, Span):
            return value
        pack, pack_size, offset, size, sha256 = str(value).split(":")
        return cls(_pack(pack, pack_size), int(offset), int(size), sha256)

    def _text(self, info: core_schema.SerializationInfo) -> str:
        if (
            info.context == FOR_A_KEY
        ):  # So that a change to one tensor leaves the keys of its neighbours alone.
            return self.sha256
        return f"{self.pack.sha256}:{self.pack.size}:{self.offset}:{self.size}:{self.sha256}"

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> core_schema.CoreSchema:
        as_text = core_schema.plain_serializer_function_ser_schema(cls._text, info_arg=True)
        return core_schema.no_info_plain_validator_function(cls._parse, serialization=as_text)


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
            self._cache.put(blob.sha256, blob.size, [data])
        return blob

    def scratch_folder(self) -> Path:
        """It shares its disk with the node's cache, which gives way."""
        if self._cache:
            self._cache.make_room(0)
        return self.store.scratch_folder()

    def adopt(self, blob: Blob, path: Path) -> None:
        """Store a finished scratch file."""
        if self._needs_writing(blob):
            self.store.adopt(blob.key, path)
        if self._cache:
            self._cache.adopt(blob.sha256, path)
        path.unlink(missing_ok=True)

    def put_stream(self, chunks: Chunks) -> Blob:
        """Store more than should be held in memory."""
        digest = hashlib.sha256()
        with scratch_file(self.scratch_folder()) as path:
            with path.open("wb") as file:
                for chunk in chunks:
                    digest.update(chunk)
                    file.write(chunk)
            blob = Blob(sha256=digest.hexdigest(), size=path.stat().st_size)
            self.adopt(blob, path)
        return blob

    def prefetch(self, blob: Blob) -> None:
        """Bring a whole blob to this node in large requests, side by side. Whoever reads it checks it."""
        if self._cache:
            self._cache.put(blob.sha256, blob.size, self.store.stream(blob.key, blob.size))

    def get(self, wanted: Blob | Span) -> bytes:
        blob, offset = (wanted.pack, wanted.offset) if isinstance(wanted, Span) else (wanted, 0)
        if self._cache:
            self.prefetch(blob)
            if (data := self._cache.get(blob.sha256, offset, wanted.size)) is not None:
                if sha256_hex(data) == wanted.sha256:
                    return data
                self._cache.drop(blob.sha256)
        with suppress(MissingKey):
            for _ in range(2):  # The first copy may have been damaged on the way.
                if sha256_hex(data := self.store.read(blob.key, offset, wanted.size)) == wanted.sha256:
                    return data
        raise self._discard(blob)

    def stream(self, blob: Blob) -> Iterator[bytes]:
        """Yield a large blob in chunks. Damage raises after the last, so an atomic write of them is safe."""
        digest = hashlib.sha256()
        with suppress(MissingKey):
            for chunk in self.store.stream(blob.key, blob.size):
                digest.update(chunk)
                yield chunk
        if digest.hexdigest() != blob.sha256:
            raise self._discard(blob)

    def _discard(self, blob: Blob) -> DamagedBlob:
        """Remove a bad copy, so that the cache sees the result as missing and makes it again."""
        self.store.delete(blob.key)
        return DamagedBlob(blob.sha256)
