"""The file that says a folder or prefix is a store, and which layout it has."""

import os
import re
from collections.abc import Iterator
from itertools import chain

from cluster.documents import DamagedDocument, Document
from cluster.errors import InputError, StoreError, Unavailable
from cluster.store import Store, open_store

StoreLocation = str | os.PathLike[str] | None
MARKER_KEY = "quantfleet-store.json"  # It holds only a format_version.
JOB_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{6}")
# What file systems, file managers and `doctor` leave in a folder that a person would call empty.
_LITTER = re.compile(r"(.*/)?(\..*|lost\+found|Thumbs\.db|desktop\.ini)|doctor/[0-9a-f]{16}")


def _files(store: Store, folder: str = "") -> Iterator[str]:
    """A folder at a time, since the first file settles the matter and a bucket may hold millions."""
    yield from (e.key for e in store.entries(folder, recursive=False) if not _LITTER.fullmatch(e.key))
    for name in store.folders(folder):
        if not _LITTER.fullmatch(name):
            yield from _files(store, f"{folder}/{name}" if folder else name)


def _holds_our_records(store: Store) -> bool:
    """Then it is a store, whatever has become of its marker."""
    jobs = (f"jobs/{name}/submission.json" for name in store.folders("jobs") if JOB_ID.fullmatch(name))
    releases = (f"releases/{name}" for name in store.folders("releases"))
    manifests = (f"{each}/{id_}/release-manifest.json" for each in releases for id_ in store.folders(each))
    return any(map(store.stat, chain(jobs, manifests)))


def _is_marked(store: Store) -> bool:
    try:
        return store.load(MARKER_KEY, Document) is not None
    except DamagedDocument:
        return False


def is_store(store: Store) -> bool:
    return store.stat(MARKER_KEY) is not None or _holds_our_records(store)


def connect_store(uri: StoreLocation, *, create: bool = False, for_jobs: bool = False) -> Store:
    """Open a store, or the default one, and prove that it answers and has a layout that we know.

    `for_jobs` refuses a place that `create` would refuse, but writes nothing.
    """
    try:
        store = open_store(os.fspath(uri or os.environ.get("QUANTFLEET_STORE") or "quantfleet-store"))
        if not _is_marked(store) and (create or for_jobs):
            # Look for the marker again: another job may have just made the store, and written that file.
            if (other := next(_files(store), None)) and not is_store(store):
                raise InputError(
                    f"{store.uri} is not a quantfleet store, and holds other things, such as {other}. "
                    f"Give an empty or new place, as in --store {store.locate('quantfleet-store')}."
                )
            if create:
                store.create(MARKER_KEY, Document())
    except (StoreError, Unavailable) as error:
        raise InputError(f"The store cannot be used. {error}") from None
    return store
