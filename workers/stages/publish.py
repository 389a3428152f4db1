"""Copies files into a release and checks them: a finished file, or a source's weights with a new header."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain

from cluster.blobs import Blob
from cluster.documents import Value
from cluster.errors import InputError, StoreError
from cluster.outputs import Context, Output, Ref
from cluster.parallel import map_in_order, read_ahead
from cluster.store import Store
from workers.containers.safetensors.header import read_safetensors_header
from workers.sources.files import check_unchanged, range_reader
from workers.sources.source import RemoteFile
from workers.tensors import TensorEntry, load_file

_CHUNK_BYTES = 4 * 2**20
_STREAMS = 4


class PlaceFile(Output):
    """A copy, not a link: damage to the cache must not reach a release."""

    stage = "publish"
    cached = False  # The file itself shows that it is done.

    file: Blob | Ref  # A Ref's result is a StoredFile.
    sha256: str
    size: int
    destination: str

    def make(self, context: Context) -> Value:
        file = load_file(self.file, context)
        if file.sha256 != self.sha256:
            raise StoreError(
                f"{self.destination} was lost, and came out differently when made again. Run again."
            )
        context.blobs.store.write(self.destination, file.chunks(context), size=file.size)
        return Value()


def _runs(start: int, size: int) -> list[tuple[int, int]]:
    return [(start + at, min(_CHUNK_BYTES, size - at)) for at in range(0, size, _CHUNK_BYTES)]


def file_digest(file: RemoteFile, tick: Callable[[], None]) -> str:
    digest, read = hashlib.sha256(), range_reader(file.location)
    for chunk in map_in_order(lambda run: read(*run), _runs(0, file.size), _STREAMS):
        tick()
        digest.update(chunk)
    if file.sha256 not in (None, digest.hexdigest()):
        raise InputError(
            f"{file.name} is damaged: its SHA-256 is not the one that the Hub gives. Copy it again."
        )
    return digest.hexdigest()


def compare_tensors(file: RemoteFile, originals: dict[str, TensorEntry], store: Store, key: str) -> None:
    """`originals` are by their new names. The copy is found through its own header, as a runtime would."""
    read, stored = range_reader(file.location), store.stat(key)
    copies = read_safetensors_header(partial(store.read, key), stored.size if stored else 0, key)

    def compare(run: tuple[TensorEntry, int, int]) -> None:
        copy, at, count = run
        if store.read(key, copy.offset + at, count) != read(originals[copy.name].offset + at, count):
            raise StoreError(f"{copy.name} differs from the source after copying. Check the store's disks.")

    runs = ((copy, *run) for copy in copies for run in _runs(0, copy.size))
    for _ in map_in_order(compare, runs, _STREAMS):
        pass


def repack_file(
    file: RemoteFile,
    header: bytes,
    originals: Sequence[tuple[str, TensorEntry]],
    store: Store,
    key: str,
    tick: Callable[[], None],
) -> tuple[str, str]:
    """Copy, then compare every tensor. Return the SHA-256 of source and copy. `tick` may raise to stop it."""
    read, digest = range_reader(file.location), hashlib.sha256(header)

    def tensors() -> Iterator[bytes]:
        runs = (run for _, entry in originals for run in _runs(entry.offset, entry.size))
        for chunk in map_in_order(lambda run: read(*run), runs, _STREAMS):
            tick()
            digest.update(chunk)
            yield chunk

    check_unchanged(file)
    with ThreadPoolExecutor(1) as pool:
        source_digest = pool.submit(file_digest, file, tick)
        store.write(
            key, chain([header], read_ahead(tensors())), size=len(header) + sum(e.size for _, e in originals)
        )
        compare_tensors(file, dict(originals), store, key)
    check_unchanged(file)
    return source_digest.result(), digest.hexdigest()
