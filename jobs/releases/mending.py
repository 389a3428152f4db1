"""Makes a release's lost or damaged records and pages again, from what is left of them."""

from contextlib import suppress
from datetime import UTC, datetime

from pydantic import ConfigDict

from cluster.documents import DamagedDocument, Document
from cluster.errors import MissingKey
from cluster.store import Store, open_store
from jobs.releases.cards import listed_digests, render_cards
from jobs.releases.catalog import (
    Release,
    load_manifest,
    load_release,
    published_ids,
    release_ids,
    resolve,
    where_to_look,
)
from jobs.releases.latest import Latest, load_latest, statuses
from jobs.releases.layout import (
    GENERATED,
    RELEASES,
    SUMS,
    draft_key,
    latest_key,
    manifest_key,
    parse_sums,
    release_folder,
)
from jobs.releases.manifest import MANIFEST_NAME, Manifest
from jobs.releases.verify import verify

_LONG_AGO = datetime(2000, 1, 1, tzinfo=UTC)


class ReleaseDraft(Document):
    """The bytes that every job with this release's id will write.

    Racing jobs differ in `job` and `created`, and perhaps in the library that draws the plot.
    """

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    manifest: bytes
    cards: dict[str, bytes]

    def is_of(self, folder: str) -> bool:
        """Also whether it is sound: the first release wrote no checksum, but a draft holds its own sums."""
        with suppress(DamagedDocument):
            manifest = Manifest.from_bytes(self.manifest, folder)
            digests = listed_digests(manifest, self.manifest, self.cards)
            return folder.endswith(manifest.id) and parse_sums(self.cards.get(SUMS, b""), SUMS) == digests
        return False


def _load_draft(store: Store, folder: str) -> ReleaseDraft | None:
    with suppress(DamagedDocument):
        if (draft := store.load(draft_key(folder), ReleaseDraft)) and draft.is_of(folder):
            return draft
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


def _last_chosen(release: Release) -> datetime:
    return max(filter(None, [release.manifest.created, release.status.promoted, release.status.returned]))


def _recalled_latest(store: Store, name: str, *, existed: bool) -> Latest | None:
    """The release that last passed or was promoted."""
    releases = readable_releases(store, name)
    held_back = {release for release, status in statuses(store, name).items() if status.is_rolled_back}
    # The first release marked none. A promotion rolled back those that were made in between.
    promotions = [(each.manifest.created, at) for each in releases if (at := each.status.promoted)]
    passed = [each for each in releases if each.status.promoted or not each.refusals]
    held_back |= {
        each.id
        for each in passed
        if not each.status.promoted and any(made < _last_chosen(each) < at for made, at in promotions)
    }
    usable = [each for each in passed if each.id not in held_back]
    chosen = [each for each in usable if each.status.promoted or not each.status.deprecated]
    if (last := max(chosen or (usable if existed else []), key=_last_chosen, default=None)) is None:
        return None
    # When its job read its inputs is not known, so any job may follow.
    at, job = last.status.promoted or _LONG_AGO, last.manifest.job
    return Latest(release=last.id, generation=len(passed), job=job, pinned_at=at, held_back=sorted(held_back))


def mend_latest(store: Store, name: str, arriving: str | None = None) -> Latest | None:
    """Return `latest`, made again if need be. `arriving` is the release that is being published."""
    is_damaged = False
    try:
        if latest := load_latest(store, name):
            return latest
    except DamagedDocument:
        is_damaged = True
    for release in release_ids(store, name):  # Beside a job, another may be about to write its manifest.
        sound_manifest(store, release_folder(name, release), was_published=arriving is None)
    recalled = _recalled_latest(store, name, existed=is_damaged)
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
    manifest = sound_manifest(store, release_folder(name, latest.release), was_published=True)
    if manifest is None and arriving not in (None, latest.release):
        store.repairs.append(
            f"{store.locate(manifest_key(name, latest.release))} is damaged or lost, so nothing is compared "
            "with that release. To mend it, submit its recipe again."
        )
    return manifest


def resolve_and_mend(store: Store, reference: str) -> tuple[str, str]:
    """For a command that writes, and so may mend the records on its way."""
    names = store.folders(RELEASES)
    if (name := reference.partition("@")[0]) in names:
        latest_manifest(store, name)
    for name, start in where_to_look(reference, names):
        for release in release_ids(store, name, start):
            sound_manifest(store, release_folder(name, release), was_published=True)
    name, release = resolve(store, reference)
    mend_latest(store, name)
    return name, release
