"""Copies files from a store into a local folder: resumable, checked, and never through a link."""

import hashlib
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from cluster.errors import InputError, StoreError
from cluster.store import Store
from jobs.releases.manifest import File

UNFINISHED = ".quantfleet-pull"


def local_path(root: Path, path: str) -> Path:
    """Where a checked path lies under `root`, if nothing there could lead a write elsewhere."""
    place, parts = root, path.split("/")
    for depth, part in enumerate(parts, 1):
        place /= part
        if place.is_symlink():
            raise InputError(f"{place} is a link, and pull never writes through one. Remove it.")
        if place.exists() and not (place.is_file() if depth == len(parts) else place.is_dir()):
            raise InputError(f"{place} is in the way of {path}. Move it, or pull into another folder.")
    return place


def is_whole(path: Path, file: File) -> bool:
    if not path.exists() or path.stat().st_size != file.size:
        return False
    with path.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest() == file.sha256


@contextmanager
def sole_writer(root: Path) -> Iterator[None]:
    """Unfinished files are kept if the block fails, for the next pull to go on from."""
    lock = local_path(root, f"{UNFINISHED}/lock")
    lock.parent.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(lock, timeout=0):
            yield
    except Timeout:
        raise InputError(f"Another pull is writing to {root}. Wait for it to end.") from None
    shutil.rmtree(lock.parent, ignore_errors=True)


def _unfinished(root: Path, file: File) -> Path:
    path = local_path(root, f"{UNFINISHED}/{file.sha256}")
    if path.exists() and (path.stat().st_nlink > 1 or path.stat().st_size > file.size):
        path.unlink()
    return path


def _finish(root: Path, unfinished: Path, file: File) -> None:
    target = local_path(root, file.path)
    target.parent.mkdir(parents=True, exist_ok=True)
    unfinished.replace(target)


def put(root: Path, file: File, content: bytes) -> None:
    unfinished = _unfinished(root, file)
    unfinished.write_bytes(content)
    _finish(root, unfinished, file)


def fetch(store: Store, key: str, root: Path, file: File, reached: Callable[[int], None]) -> int:
    """Return how many bytes were read from the store. `reached` hears how long the file is so far."""
    unfinished = _unfinished(root, file)
    with unfinished.open("a+b") as opened:
        opened.seek(0)
        digest = hashlib.file_digest(opened, "sha256")
        kept = opened.tell()
        for chunk in store.stream(key, file.size - kept, offset=kept):
            opened.write(chunk)
            digest.update(chunk)
            reached(opened.tell())
    if digest.hexdigest() == file.sha256:
        _finish(root, unfinished, file)
        return file.size - kept
    unfinished.unlink()
    if kept:  # The fault may lie in what was kept.
        return file.size - kept + fetch(store, key, root, file, reached)
    raise damaged(store, key)


def damaged(store: Store, key: str) -> StoreError:
    return StoreError(
        f"{store.locate(key)} is missing or has changed since it was published, so it was not pulled. "
        "`quantfleet releases verify --repair` mends every such file."
    )
