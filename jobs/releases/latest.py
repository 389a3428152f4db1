"""The records that change while releases do not: which one is `latest`, and the status of each."""

from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any, TypeVar

from cluster.documents import Document, now
from cluster.errors import MissingKey, Unavailable
from cluster.store import Store
from jobs.releases.layout import latest_key, status_key
from jobs.releases.manifest import Manifest

D = TypeVar("D", bound=Document)
_ATTEMPTS = 50
_CLOCK_TOLERANCE = timedelta(minutes=5)


def revise(
    store: Store, key: str, kind: type[D], change: Callable[[D | None], D | None]
) -> tuple[D | None, D | None]:
    """Change a document by compare-and-swap, so that no writer's change is lost. Returns it before and after.

    `change` may run again, and returns None to write nothing.
    """
    for _ in range(_ATTEMPTS):
        try:
            data, version = store.read_versioned(key)
            current = kind.from_bytes(data, store.locate(key))
        except MissingKey:
            current, version = None, None
        wanted = change(current)
        if wanted is None:
            return current, current
        if store.swap(key, wanted.to_bytes(), version):
            return current, wanted
    raise Unavailable(f"{store.locate(key)} keeps changing. The release is whole; run the command again.")


class Latest(Document):
    release: str
    generation: int
    job: str
    pinned_at: datetime  # When that job read its inputs, or when the release was promoted.
    # Releases that `promote` moved away from. Kept here, so that one swap both rolls back and holds.
    held_back: list[str] = []


def load_latest(store: Store, name: str) -> Latest | None:
    return store.load(latest_key(name), Latest)


def latest_release(store: Store, name: str) -> str | None:
    latest = load_latest(store, name)
    return latest.release if latest else None


def _successor(current: Latest | None, release: str, job: str, at: datetime, held_back: list[str]) -> Latest:
    generation = current.generation + 1 if current else 1
    return Latest(release=release, generation=generation, job=job, pinned_at=at, held_back=held_back)


def move_latest(store: Store, manifest: Manifest, job: str, pinned_at: datetime) -> bool:
    """Point `latest` at a job's release and say whether it changed. Of overlapping jobs, later inputs win."""

    def change(current: Latest | None) -> Latest | None:
        if current is None:
            return _successor(None, manifest.id, job, pinned_at, [])
        # A time in the future came from a wrong clock, and must not block every job until then.
        if manifest.id in current.held_back or pinned_at <= current.pinned_at <= now() + _CLOCK_TOLERANCE:
            return None
        if current.release == manifest.id:
            # Note the time even so: a slower job with older inputs must not replace what was just confirmed.
            return current.model_copy(update={"pinned_at": pinned_at})
        return _successor(current, manifest.id, job, pinned_at, current.held_back)

    before, after = revise(store, latest_key(manifest.name), Latest, change)
    return (before and before.release) != (after and after.release)


def choose_latest(store: Store, name: str, release: str, job: str) -> Latest | None:
    """Point `latest` at a release that a person chose, and return what it was."""

    def change(current: Latest | None) -> Latest | None:
        if current and current.release == release:
            return None
        held_back = {*current.held_back, current.release} - {release} if current else set()
        return _successor(current, release, job, now(), sorted(held_back))

    return revise(store, latest_key(name), Latest, change)[0]


class ReleaseStatus(Document):
    """What has been decided about a release. It lies beside the release."""

    refusals: list[str] = []  # Of the last job that made the release.
    deprecated: str | None = None  # The reason.
    promoted: datetime | None = None


def load_status(store: Store, folder: str) -> ReleaseStatus:
    """A release about which nothing was decided has no record."""
    return store.load(status_key(folder), ReleaseStatus) or ReleaseStatus()


def set_status(store: Store, folder: str, **fields: Any) -> ReleaseStatus:
    def change(stored: ReleaseStatus | None) -> ReleaseStatus | None:
        current = stored or ReleaseStatus()
        wanted = current.model_copy(update=fields)
        return None if wanted == current else wanted

    return revise(store, status_key(folder), ReleaseStatus, change)[1] or ReleaseStatus()
