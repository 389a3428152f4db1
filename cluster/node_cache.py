"""A bounded folder of blobs on each node, so that weights cross the network once."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

from cluster.errors import StoreError
from cluster.store.folder import FolderStore

# Each process looks at the folder's size after adding this share of the limit.
_TRIM_EVERY = 1 / 32
_ABANDONED_SECONDS = 3 * 3600  # A killed export leaves its scratch file here.


class NodeCache:
    """Processes share it without locks. It never fails a task: a full disk is only a miss."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._files = FolderStore(folder)
        self._limit = limit
        self._added_since_trim = limit

    def get(self, sha256: str) -> bytes | None:
        with suppress(StoreError, OSError):
            data = self._files.read(sha256)
            os.utime(self._files.locate(sha256))
            return data
        return None

    def put(self, sha256: str, data: bytes | memoryview) -> None:
        if len(data) > self._limit:
            return
        with suppress(StoreError):
            self._files.write(sha256, [data], durable=False)
            self._added_since_trim += len(data)
            if self._added_since_trim > self._limit * _TRIM_EVERY:
                self._trim()

    def _trim(self) -> None:
        self._added_since_trim = 0
        self._files.clear_unfinished_writes(time.time() - _ABANDONED_SECONDS, dry_run=False)
        kept = 0
        ours = [e for e in self._files.entries(recursive=False) if re.fullmatch("[0-9a-f]{64}", e.key)]
        for entry in sorted(ours, key=lambda entry: -entry.modified):
            kept += entry.size
            if kept > self._limit:
                self._files.delete(entry.key)
