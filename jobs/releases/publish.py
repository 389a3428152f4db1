"""Puts a release in the store: files, then the manifest, then `latest`."""

import time
from collections.abc import Callable
from datetime import datetime, timedelta

from cluster.blobs import Blob
from cluster.documents import Document, now
from cluster.errors import MissingKey, Unavailable
from cluster.graph import Graph, Task
from cluster.outputs import Ref
from cluster.store import Store
from jobs.graphs import needs
from jobs.releases.manifest import MANIFEST_NAME, File, Manifest
from workers.stages.publish import PlaceFile

RELEASES = "releases"
DELETION_SECONDS = 300  # A marker older than this was left by a `gc` that died.
_SWAP_ATTEMPTS = 50
_CLOCK_TOLERANCE = timedelta(minutes=5)


class Latest(Document):
    release: str
    generation: int
    job: str
    pinned_at: datetime  # When that job read its inputs.


def release_folder(name: str, release_id: str) -> str:
    return f"{RELEASES}/{name}/{release_id}"


def manifest_key(name: str, release_id: str) -> str:
    return f"{release_folder(name, release_id)}/{MANIFEST_NAME}"


def deletion_key(folder: str) -> str:
    """`gc` holds this marker while it removes a release."""
    return f"{folder}.deleting.json"


def wait_for_deletion(store: Store, folder: str, pause: Callable[[], None]) -> None:
    """Call this with the folder leased. Either `gc` sees the lease, or this sees its marker."""
    while (marker := store.stat(deletion_key(folder))) and time.time() - marker.modified < DELETION_SECONDS:
        pause()
        time.sleep(1)


def latest_key(name: str) -> str:
    return f"{RELEASES}/{name}/latest.json"


def add_placements(graph: Graph, store: Store, folder: str, files: list[File]) -> list[Ref]:
    """Writes are atomic and checked, so a file that is already there is whole."""
    refs = []
    for file in files:
        entry = store.stat(key := f"{folder}/{file.path}")
        if entry is None or entry.size != file.size:
            output = PlaceFile(file=Blob(sha256=file.sha256, size=file.size), destination=key)
            refs.append(graph.add(output, Task("publish", file.path, needs.COPYING)))
    return refs


def latest_release(store: Store, name: str) -> str | None:
    latest = store.load(latest_key(name), Latest)
    return latest.release if latest else None


def move_latest(store: Store, manifest: Manifest, job: str, pinned_at: datetime) -> bool:
    """Point `latest` at a release and say whether it changed. Of overlapping jobs, later inputs win."""
    key = latest_key(manifest.name)
    for _ in range(_SWAP_ATTEMPTS):
        try:
            data, version = store.read_versioned(key)
            current = Latest.from_bytes(data, store.locate(key))
        except MissingKey:
            current, version = None, None
        # A time in the future came from a wrong clock, and must not block every job until then.
        if current and pinned_at <= current.pinned_at <= now() + _CLOCK_TOLERANCE:
            return False
        if current and current.release == manifest.id:
            # Note the time even so: a slower job with older inputs must not replace what was just confirmed.
            wanted = current.model_copy(update={"pinned_at": pinned_at})
        else:
            generation = current.generation + 1 if current else 1
            wanted = Latest(release=manifest.id, generation=generation, job=job, pinned_at=pinned_at)
        if store.swap(key, wanted.to_bytes(), version):
            return current is None or current.release != manifest.id
    raise Unavailable(f"{store.locate(key)} keeps changing. The release is whole; run the job again.")
