"""What has been decided about a release. It lies beside the release, which never changes."""

from datetime import datetime
from typing import Any

from cluster.documents import Document
from cluster.store import Store
from jobs.releases.layout import status_key
from jobs.releases.revise import revise


class ReleaseStatus(Document):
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
