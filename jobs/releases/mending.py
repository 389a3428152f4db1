"""Makes a release's lost or damaged records and pages again, from what is left of them."""

from contextlib import suppress
from datetime import UTC, datetime

from pydantic import ConfigDict

from cluster.documents import DamagedDocument, Document
from cluster.errors import MissingKey
from cluster.store import Store, open_store
from jobs.releases.cards import render_cards
from jobs.releases.catalog import Release, load_manifest, load_release, published_ids
from jobs.releases.latest import Latest, load_latest
from jobs.releases.layout import GENERATED, SUMS, draft_key, latest_key, release_folder
from jobs.releases.manifest import MANIFEST_NAME, Manifest
from jobs.releases.verify import verify

_LONG_AGO = datetime(2000, 1, 1, tzinfo=UTC)


class ReleaseDraft(Document):
    """The bytes that every job with this release's id will write.

    Racing jobs differ in `job` and `created`, and perhaps in the library that draws the plot.
    """

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
    needs_checksum = True

    manifest: bytes
    cards: dict[str, bytes]


def _load_draft(store: Store, folder: str) -> ReleaseDraft | None:
    with suppress(DamagedDocument):
        return store.load(draft_key(folder), ReleaseDraft)
    return None


def _restore(store: Store, folder: str, contents: dict[str, bytes]) -> None:
    for name, content in contents.items():
        if store.stat(key := f"{folder}/{name}") is None or store.read(key) != content:
            store.write(key, [content])
            store.note_repair(key)


def sound_manifest(store: Store, folder: str, *, was_published: bool = False) -> Manifest | None:
    """A damaged one is restored from its draft, and is None if that has gone too.

    An absent one may be that of a job which has not finished, unless `was_published`.
    """
    with suppress(DamagedDocument):
        if (manifest := load_manifest(store, folder)) or not was_published:
            return manifest
    if (draft := _load_draft(store, folder)) is None:
        return None
    files = Manifest.from_bytes(draft.manifest, store.locate(draft_key(folder))).all_files
    if not (store.stat(f"{folder}/{MANIFEST_NAME}") or any(store.stat(f"{folder}/{f.path}") for f in files)):
        return None  # Someone removed the whole release.
    _restore(store, folder, draft.cards | {MANIFEST_NAME: draft.manifest})
    return load_manifest(store, folder)


def mend_pages(store: Store, folder: str, manifest: Manifest) -> None:
    """`manifest` is the one that lies, sound, in the folder."""
    if verify(open_store(store.locate(folder)), only=GENERATED).problems or not store.stat(
        f"{folder}/{SUMS}"
    ):
        draft, data = _load_draft(store, folder), store.read(f"{folder}/{MANIFEST_NAME}")
        _restore(
            store, folder, draft.cards if draft and draft.manifest == data else render_cards(manifest, data)
        )


def readable_releases(store: Store, name: str) -> list[Release]:
    releases = []
    for release in published_ids(store, name):
        with suppress(DamagedDocument, MissingKey):
            releases.append(load_release(store, name, release))
    return releases


def _recalled_latest(releases: list[Release]) -> Latest | None:
    """The release that last passed or was promoted. A promotion rolled back all that were made before it."""
    chosen = [each for each in releases if each.status.promoted or not each.cautions]
    if not chosen:
        return None
    last = max(chosen, key=lambda each: each.status.promoted or each.manifest.created)
    promotions = [(each.manifest.created, at) for each in releases if (at := each.status.promoted)]
    held_back = [
        each.id
        for each in chosen
        if each is not last and any(made < each.manifest.created < at for made, at in promotions)
    ]
    at = (
        last.status.promoted or _LONG_AGO
    )  # When its job read its inputs is not known, so any job may follow.
    return Latest(
        release=last.id, generation=len(chosen), job=last.manifest.job, pinned_at=at, held_back=held_back
    )


def mend_latest(store: Store, name: str, arriving: str | None = None) -> Latest | None:
    """Return `latest`, made again if need be. `arriving` is the release that is being published."""
    is_damaged = False
    try:
        if latest := load_latest(store, name):
            return latest
    except DamagedDocument:
        is_damaged = True
    recalled = _recalled_latest(readable_releases(store, name))
    if recalled is None or (not is_damaged and recalled.release == arriving and not recalled.held_back):
        return None
    latest = store.create(latest_key(name), recalled)
    if not is_damaged:
        store.note_repair(latest_key(name))
    store.repairs.append(
        f"By the dates of its releases and promotions, `latest` of {name} was {latest.release}."
    )
    return latest


def latest_manifest(store: Store, name: str, arriving: str | None = None) -> Manifest | None:
    """None too if it is beyond repair, which must not keep a sound release from replacing it."""
    latest = mend_latest(store, name, arriving)
    if latest is None:
        return None
    return sound_manifest(store, release_folder(name, latest.release), was_published=True)
