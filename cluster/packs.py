"""Joins many pieces into a few large blobs, so that a thousand experts are not a thousand objects."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from cluster.blobs import Blob, Blobs, Span
from cluster.documents import sha256_hex
from cluster.store.folder import explain_disk_errors, scratch_file

PACK_BYTES = 2**27


class Packer:
    """A pack is named by its pieces' digests, and only they are checked. So no byte is hashed twice."""

    def __init__(self, blobs: Blobs) -> None:
        self._blobs, self._files, self._sender = blobs, ExitStack(), ThreadPoolExecutor(1)
        self._spans: list[Span] = []
        self._open: list[tuple[int, int, str]] = []  # The offset, size and digest of each piece not yet sent.
        self._path: Path | None = None
        self._filled = 0
        self._sending: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._files:
            self._sender.shutdown()

    def add(self, data: bytes | memoryview) -> int:
        """Returns the piece's place in what `finish` returns."""
        if self._filled + len(data) > PACK_BYTES:
            self._send()
        self._path = self._path or self._files.enter_context(scratch_file(self._blobs.scratch_folder()))
        with explain_disk_errors(self._path), self._path.open("ab") as file:
            file.write(data)
        self._open.append((self._filled, len(data), sha256_hex(data)))
        self._filled += len(data)
        return len(self._spans) + len(self._open) - 1

    def _send(self) -> None:
        """One pack goes up while the next is filled."""
        if self._sending:
            self._sending.result()
        if self._path:
            digests = " ".join(sha256 for *_, sha256 in self._open)
            pack = Blob(sha256=sha256_hex(f"pack of {digests}".encode()), size=self._filled)
            self._spans += [Span(pack, *piece) for piece in self._open]
            self._sending = self._sender.submit(self._blobs.adopt, pack, self._path)
            self._open, self._path, self._filled = [], None, 0

    def finish(self) -> list[Span]:
        self._send()
        self._send()  # Waits for the last.
        self._sender.shutdown()
        return self._spans
