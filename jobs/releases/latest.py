"""The records that change while releases do not: which one is `latest`, and the status of each."""

import re
from datetime import datetime, timedelta
from typing import Any

from cluster.documents import DamagedDocument, Document, now
from cluster.store import Store
from jobs.releases.layout import RELEASE_ID, RELEASES, latest_key, release_folder, status_key
from jobs.releases.manifest import Manifest

_CLOCK_TOLERANCE = timedelta(minutes=5)


class Latest(Document):
    way_out = "Submit the job again, or run `quantfleet releases promote NAME@ID`."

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

    before, after = store.revise(latest_key(manifest.name), Latest, change)
    return (before and before.release) != (after and after.release)


def choose_latest(store: Store, name: str, release: str, job: str) -> Latest | None:
    """Point `latest` at a release that a person chose, and return what it was."""

    def change(current: Latest | None) -> Latest | None:
        if current and current.release == release:
            return None
        held_back = {*current.held_back, current.release} - {release} if current else set()
        return _successor(current, release, job, now(), sorted(held_back))

    return store.revise(latest_key(name), Latest, change)[0]


class ReleaseStatus(Document):
    """What has been decided about a release. It lies beside the release."""

    refusals: list[str] = []  # Of the last job that made the release.
    deprecated: str | None = None  # The reason.
    promoted: datetime | None = None
    # These two repeat what `latest` knows, so that it can be made again.
    is_rolled_back: bool = False
    returned: datetime | None = None  # When a job last moved `latest` back to it.
    damaged: list[str] = []  # Files that `verify --repair` could not mend. The next job replaces them.


# Only a person knows whether it was deprecated, so until one says, it is.
UNKNOWN_STATUS = ReleaseStatus(
    deprecated="its status record was damaged, and may have said so. If not, run `releases deprecate --undo`"
)


def load_status(store: Store, folder: str) -> ReleaseStatus:
    """A release about which nothing was decided has no record."""
    try:
        return store.load(status_key(folder), ReleaseStatus) or ReleaseStatus()
    except DamagedDocument:
        return UNKNOWN_STATUS


def statuses(store: Store, name: str) -> dict[str, ReleaseStatus]:
    """By id. A status may outlive its release."""
    keys = (entry.key for entry in store.entries(f"{RELEASES}/{name}", recursive=False))
    ids = [found[1] for key in keys if (found := re.search(rf"/({RELEASE_ID})\.status\.json$", key))]
    return {release: load_status(store, release_folder(name, release)) for release in ids}


def set_status(store: Store, folder: str, **fields: Any) -> ReleaseStatus:
    def change(stored: ReleaseStatus | None) -> ReleaseStatus | None:
        current = stored or ReleaseStatus()
        wanted = current.model_copy(update=fields)
        return None if wanted == current else wanted

    return store.revise(status_key(folder), ReleaseStatus, change, UNKNOWN_STATUS)[1] or ReleaseStatus()
