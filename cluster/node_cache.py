"""A bounded folder of blobs on each node, so that weights cross the network once."""

import os
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from cluster.errors import StoreError
from cluster.store.base import Chunks
from cluster.store.folder import FolderStore

# Each process looks at the folder's size after adding this share of the limit.
_TRIM_EVERY = 1 / 32
_ABANDONED_SECONDS = 3 * 3600  # A killed task leaves its scratch files here.
_SPARE_BYTES = 2**31  # The cache leaves this much of its disk to them.


class NodeCache:
    """Processes share it. It never fails a task: a full disk is only a miss."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._files = FolderStore(folder)
        self._limit = limit
        self._added_since_trim = limit

    def get(self, sha256: str, start: int, length: int) -> bytes | None:
        with suppress(StoreError, OSError):
            data = self._files.read(sha256, start, length)
            os.utime(self._files.locate(sha256))
            return data
        return None

    def make_room(self, size: int) -> bool:
        """Evict blobs if the disk is nearly full, and say whether one of that size may then be kept."""
        with suppress(StoreError, OSError):
            self._files.scratch_folder().mkdir(parents=True, exist_ok=True)
            if shutil.disk_usage(self._files.root).free < _SPARE_BYTES + size:
                self._trim()
            return size <= self._limit and shutil.disk_usage(self._files.root).free >= _SPARE_BYTES + size
        return False

    def put(self, sha256: str, size: int, chunks: Chunks) -> None:
        """`chunks` is read only if the blob is absent, and by one of the node's tasks at a time."""
        with suppress(StoreError, OSError):
            if self._files.stat(sha256) or not self.make_room(size):
                return
            with FileLock(self._files.root / f".lock-{sha256[:2]}"):
                if not self._files.stat(sha256):
                    self._files.write(sha256, chunks, durable=False)
                    self._added(size)

    def adopt(self, sha256: str, path: Path) -> None:
        with suppress(StoreError, OSError):
            if self.make_room(size := path.stat().st_size):
                self._files.adopt(sha256, path)
                self._added(size)

    def drop(self, sha256: str) -> None:
        with suppress(StoreError):
            self._files.delete(sha256)

    def _added(self, size: int) -> None:
        self._added_since_trim += size
        if self._added_since_trim > self._limit * _TRIM_EVERY:
            self._trim()

    def _trim(self) -> None:
        self._added_since_trim = 0
        self._files.clear_unfinished_writes(time.time() - _ABANDONED_SECONDS, dry_run=False)
        kept = 0
        ours = [e for e in self._files.entries(recursive=False) if re.fullmatch("[0-9a-f]{64}", e.key)]
        free = shutil.disk_usage(self._files.root).free
        limit = min(self._limit, sum(entry.size for entry in ours) + free - 2 * _SPARE_BYTES)
        for entry in sorted(ours, key=lambda entry: -entry.modified):
            kept += entry.size
            if kept > limit:
                self._files.delete(entry.key)
