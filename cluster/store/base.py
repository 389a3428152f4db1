"""What every store can do. All writes are atomic: a reader sees the whole value or none of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from cluster.documents import DamagedDocument, Document
from cluster.errors import InputError, MissingKey, Unavailable
from cluster.parallel import map_in_order

CHUNK_BYTES = 16 * 2**20
REMOTE_STREAMS = 8  # One connection gets a small part of a node's bandwidth.
_SWAP_ATTEMPTS = 50
T = TypeVar("T")
R = TypeVar("R")
D = TypeVar("D", bound=Document)
Chunks = Iterable[bytes | memoryview]


@dataclass(frozen=True)
class Entry:
    key: str
    size: int
    modified: float
    stamp: str  # Changes whenever the contents do.


def check_key(key: str) -> str:
    """Refuse names that could leave the store's folder."""
    if any(part in ("", ".", "..") for part in key.split("/")) or "\\" in key or not key.isprintable():
        raise InputError(f"{key!r} is not a safe file name: it must be printable and stay inside its folder.")
    return key


def stream_ranges(read: Callable[[int, int], bytes], size: int, streams: int) -> Iterator[bytes]:
    """`read` takes a start and a length."""
    starts = range(0, size, CHUNK_BYTES)
    return map_in_order(lambda start: read(start, min(CHUNK_BYTES, size - start)), starts, streams)


class Store(ABC):
    uri: str
    is_local: bool
    streams: int  # How many requests to have under way.

    @cached_property
    def repairs(self) -> list[str]:
        """What was found damaged or lost and made again, for the command to tell its user."""
        return []

    def note_repair(self, key: str) -> None:
        self.repairs.append(f"{self.locate(key)} was damaged or lost, and has been made again.")

    @abstractmethod
    def stat(self, key: str) -> Entry | None: ...

    @abstractmethod
    def read(self, key: str, start: int = 0, length: int | None = None) -> bytes:
        """Return up to `length` bytes from `start`, or raise MissingKey."""

    @abstractmethod
    def read_versioned(self, key: str) -> tuple[bytes, str]:
        """Return the value and a version for `swap`, or raise MissingKey."""

    @abstractmethod
    def write(self, key: str, chunks: Chunks, *, durable: bool = True, size: int | None = None) -> None:
        """Replace the value. Nothing changes if `chunks` raises. Caches need not be `durable`.

        `size` is how many bytes to expect. Without it, S3 takes 167 GB at most.
        """

    @abstractmethod
    def swap(self, key: str, data: bytes, version: str | None) -> bool:
        """Write only if the key is still at `version` (None: absent), and say whether it was."""

    @abstractmethod
    def scratch_folder(self) -> Path:
        """Where to prepare a file for `adopt`."""

    @abstractmethod
    def adopt(self, key: str, path: Path) -> None:
        """Store a finished scratch file, which may be moved."""

    @abstractmethod
    def delete(self, key: str) -> None: ...

    @abstractmethod
    def entries(self, folder: str = "", *, recursive: bool = True) -> list[Entry]:
        """The files in a folder, sorted by key."""

    @abstractmethod
    def folders(self, folder: str) -> list[str]:
        """The sorted names of the folders directly inside. Some may be empty."""

    @abstractmethod
    def clear_unfinished_writes(self, before: float, *, dry_run: bool, keys: str = ".*") -> int:
        """Drop and count what killed writers left before a Unix time. Uploads must match `keys`."""

    def locate(self, key: str) -> str:
        return f"{self.uri.rstrip('/')}/{key}"

    def stream(self, key: str, size: int, offset: int = 0) -> Iterator[bytes]:
        return stream_ranges(lambda start, length: self.read(key, offset + start, length), size, self.streams)

    def each(self, request: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Make many small requests, side by side where each is a round trip."""
        return list(map_in_order(request, items, self.streams))

    def load(self, key: str, kind: type[D]) -> D | None:
        try:
            return kind.from_bytes(self.read(key), self.locate(key))
        except MissingKey:
            return None

    def save(self, key: str, document: Document, *, durable: bool = True) -> None:
        self.write(key, [document.to_bytes()], durable=durable)

    def revise(
        self, key: str, kind: type[D], change: Callable[[D | None], D | None], if_damaged: D | None = None
    ) -> tuple[D | None, D | None]:
        """Change a document by compare-and-swap, so that no change is lost. Returns it before and after.

        `change` may run again, and returns None to write nothing. A damaged document is read as `if_damaged`.
        """
        for _ in range(_SWAP_ATTEMPTS):
            current, version, is_damaged = None, None, False
            try:
                data, version = self.read_versioned(key)
                current = kind.from_bytes(data, self.locate(key))
            except MissingKey:
                pass
            except DamagedDocument:
                current, is_damaged = if_damaged, True
            wanted = change(current) or (current if is_damaged else None)
            if wanted is None:
                return current, current
            if self.swap(key, wanted.to_bytes(), version):
                if is_damaged:
                    self.note_repair(key)
                return current, wanted
        raise Unavailable(f"{self.locate(key)} keeps changing. Run the command again.")

    def create(self, key: str, document: D) -> D:
        """Save a document unless the key has a sound one, and return whichever is there afterwards."""
        return self.revise(key, type(document), lambda stored: None if stored else document)[1] or document
