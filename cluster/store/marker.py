"""The file that says a folder or prefix is a store, and which layout it has."""

import os

from cluster.documents import Document
from cluster.errors import InputError, StoreError, Unavailable
from cluster.store import Store, open_store

MARKER_KEY = "quantfleet-store.json"


class StoreMarker(Document):
    pass


def store_uri(given: str | os.PathLike[str] | None) -> str:
    return os.fspath(given or os.environ.get("QUANTFLEET_STORE") or "quantfleet-store")


def connect_store(uri: str, *, create: bool) -> Store:
    """Open a store and prove that it answers and has a layout that we know."""
    try:
        store = open_store(uri)
        if store.load(MARKER_KEY, StoreMarker) is None and create:
            store.create(MARKER_KEY, StoreMarker())
    except (StoreError, Unavailable) as error:
        raise InputError(f"The store cannot be used. {error}") from None
    return store
