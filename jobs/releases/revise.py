"""Changes a small document by compare-and-swap, so that no writer's change is lost."""

from collections.abc import Callable
from typing import TypeVar

from cluster.documents import Document
from cluster.errors import MissingKey, Unavailable
from cluster.store import Store

D = TypeVar("D", bound=Document)
_ATTEMPTS = 50


def revise(
    store: Store, key: str, kind: type[D], change: Callable[[D | None], D | None]
) -> tuple[D | None, D | None]:
    """Return the document before and after. `change` may run again, and returns None to write nothing."""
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
