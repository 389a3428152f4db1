"""A store in a local folder. Values are written beside it and renamed into place."""

import errno
import os
import re
import stat
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from cluster.documents import sha256_hex
from cluster.errors import MissingKey, StoreError
from cluster.store.base import Chunks, Entry, Store, check_key

_SCRATCH = ".scratch"


@contextmanager
def explain_disk_errors(place: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise StoreError(
                f"The disk is full at {place} ({error.strerror}). "
                "Free some space and run the same command again; finished work is kept."
            ) from None
        raise StoreError(
            f"Cannot use {place}: {error.strerror}. Check the path and its permissions."
        ) from None


@contextmanager
def scratch_file(folder: Path) -> Iterator[Path]:
    """A fresh path, removed afterwards unless it was moved."""
    path = folder / uuid.uuid4().hex
    with explain_disk_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)


def _past_the_page_cache(chunks: Chunks, file: BinaryIO) -> Iterator[bytes | memoryview]:
    """A release's files are not read again here, and would push the pieces they are made of out of memory."""
    for chunk in chunks:
        yield chunk
        if sys.platform == "linux":  # It starts writing what is new, and frees what has been written.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class FolderStore(Store):
    is_local = True
    streams = 1

    def __init__(self, folder: str | Path) -> None:
        self.root = Path(os.path.expanduser(folder)).absolute()
        self.uri = str(self.root)

    def _path(self, key: str) -> Path:
        return self.root / check_key(key)

    def stat(self, key: str) -> Entry | None:
        with explain_disk_errors(self.locate(key)), suppress(FileNotFoundError):
            info = self._path(key).stat()
            if stat.S_ISREG(info.st_mode):
                return Entry(key, info.st_size, info.st_mtime, f"{info.st_mtime_ns}-{info.st_ctime_ns}")
        return None

    def read(self, key: str, start: int = 0, length: int | None = None) -> bytes:
        with explain_disk_errors(self.locate(key)):
            try:
                with self._path(key).open("rb") as file:
                    file.seek(start)
                    return file.read(length)
            except FileNotFoundError:
                raise MissingKey(f"{self.locate(key)} does not exist.") from None

    def read_versioned(self, key: str) -> tuple[bytes, str]:
        data = self.read(key)
        return data, sha256_hex(data)

    def write(self, key: str, chunks: Chunks, *, durable: bool = True, size: int | None = None) -> None:
        with scratch_file(self.scratch_folder()) as path:
            with path.open("wb") as file:
                file.writelines(_past_the_page_cache(chunks, file) if durable else chunks)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            self.adopt(key, path)

    def swap(self, key: str, data: bytes, version: str | None) -> bool:
        with explain_disk_errors(self.uri):
            self.root.mkdir(parents=True, exist_ok=True)
            with FileLock(self.root / ".lock"):
                current = self.read_versioned(key)[1] if self.stat(key) else None
                if current == version:
                    self.write(key, [data])
                return current == version

    def scratch_folder(self) -> Path:
        return self.root / _SCRATCH

    def adopt(self, key: str, path: Path) -> None:
        target = self._path(key)
        with explain_disk_errors(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            path.replace(target)

    def delete(self, key: str) -> None:
        path = self._path(key)
        with explain_disk_errors(path):
            path.unlink(missing_ok=True)
        # Only deep folders go when empty: writers share the top two levels, and would race with this.
        with suppress(OSError):
            for parent in list(Path(key).parents)[:-3]:
                (self.root / parent).rmdir()

    def _children(self, folder: str) -> list[os.DirEntry[str]]:
        path = self._path(folder) if folder else self.root
        with explain_disk_errors(path), suppress(FileNotFoundError):
            return list(os.scandir(path))
        return []

    def entries(self, folder: str = "", *, recursive: bool = True) -> list[Entry]:
        found: list[Entry] = []
        for child in self._children(folder):
            key = f"{folder}/{child.name}" if folder else child.name
            if child.name.startswith(".") or not key.isprintable() or "\\" in key:
                continue
            if child.is_dir():
                found += self.entries(key) if recursive else []
            elif entry := self.stat(key):
                found.append(entry)
        return sorted(found, key=lambda entry: entry.key)

    def folders(self, folder: str) -> list[str]:
        return sorted(child.name for child in self._children(folder) if child.is_dir())

    def clear_unfinished_writes(self, before: float, *, dry_run: bool, keys: str = ".*") -> int:
        ours = [e for e in self.entries(_SCRATCH) if re.fullmatch(rf"{_SCRATCH}/[0-9a-f]{{32}}", e.key)]
        stale = [entry for entry in ours if entry.modified < before]
        for entry in [] if dry_run else stale:
            self.delete(entry.key)
        return len(stale)
