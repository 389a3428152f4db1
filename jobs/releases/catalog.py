"""Finds releases by what people call them: NAME, NAME@ID or the start of an id."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from cluster.documents import DamagedDocument, NewerDocument, Value, has_checksum, sha256_hex
from cluster.errors import InputError, MissingKey
from cluster.store import Store
from jobs.policy.rules import did_you_mean
from jobs.releases.latest import ReleaseStatus, latest_release, load_latest, load_status
from jobs.releases.layout import RELEASES, SUMS, manifest_key, release_folder
from jobs.releases.manifest import MANIFEST_NAME, Manifest

_HINT = "`quantfleet releases list` shows the releases of a --store."


@dataclass(frozen=True)
class Release:
    name: str
    id: str
    manifest: Manifest
    status: ReleaseStatus

    @property
    def label(self) -> str:
        return f"{self.name}@{self.id}"

    @property
    def folder(self) -> str:
        return release_folder(self.name, self.id)

    @property
    def refusals(self) -> list[str]:
        return self.status.refusals or self.manifest.refusals

    @property
    def cautions(self) -> list[str]:
        refused = [f"{self.label} was refused: {reason}" for reason in self.refusals]
        return refused + ([f"{self.label} is deprecated: {why}"] if (why := self.status.deprecated) else [])


class Listing(Value):
    name: str
    id: str
    release: str  # Its folder or URI.
    states: list[str]
    created: datetime | None = None  # None if it cannot be read. `problem` then says why.
    size: int = 0
    variants: list[str] = []
    refusals: list[str] = []
    deprecated: str | None = None
    problem: str | None = None


def release_ids(store: Store, name: str, start: str = "") -> list[str]:
    """Of folders, which may lack a manifest. A file manager's "ID copy" is none."""
    folders = store.folders(f"{RELEASES}/{name}")
    return [each for each in folders if each.isalnum() and each.startswith(start)]


def published_ids(store: Store, name: str, start: str = "") -> list[str]:
    ids = release_ids(store, name, start)
    manifests = store.each(store.stat, [manifest_key(name, release) for release in ids])
    return [release for release, manifest in zip(ids, manifests, strict=True) if manifest]


def _unknown(store: Store, what: str, name: str, names: list[str]) -> InputError:
    near = "" if name in names else did_you_mean(name, names)
    return InputError(f"There is no release {what!r} in {store.uri}.{near} {_HINT}")


def where_to_look(reference: str, names: list[str]) -> list[tuple[str, str]]:
    """Each name under which a reference may mean an id, with how that id begins."""
    name, at, start = reference.partition("@")
    if name in names:
        return [(name, start.lower())] if start else []
    return [(each, reference.lower()) for each in names if reference and not at]


def resolve(store: Store, reference: str) -> tuple[str, str]:
    """Return a name and an id, without reading the manifest. A name outranks an id that begins alike."""
    names = store.folders(RELEASES)
    name, at, start = reference.partition("@")
    if name in names and (not at or start == "latest"):
        if latest := latest_release(store, name):
            return name, latest
        raise InputError(
            f"{name} has no `latest`: no release of it has passed, or its record is lost. "
            f"Give NAME@ID, or promote one. {_HINT}"
        )
    places = where_to_look(reference, names)
    matches = [(each, id_) for each, begins in places for id_ in published_ids(store, each, begins)]
    if not matches:
        raise _unknown(store, reference, name, names)
    if len(matches) > 1:
        some = ", ".join(map("@".join, matches[:5]))
        raise InputError(f"{len(matches)} releases match {reference!r}, such as {some}. Give more of the id.")
    return matches[0]


def load_manifest(store: Store, folder: str) -> Manifest | None:
    try:
        data = store.read(key := f"{folder}/{MANIFEST_NAME}")
    except MissingKey:
        return None
    manifest = Manifest.from_bytes(data, store.locate(key))
    if not folder.endswith(f"/{manifest.id}"):
        raise Manifest.damage(store.locate(key), f"it is that of another release, {manifest.id}")
    with suppress(MissingKey):  # The first release wrote no checksums, so there the sums must vouch for it.
        if not has_checksum(data) and sha256_hex(data).encode() not in store.read(f"{folder}/{SUMS}"):
            raise Manifest.damage(store.locate(key), f"it does not match {SUMS}")
    return manifest


def load_release(store: Store, name: str, release_id: str) -> Release:
    if (manifest := load_manifest(store, folder := release_folder(name, release_id))) is None:
        raise MissingKey(f"{store.locate(manifest_key(name, release_id))} is missing. {Manifest.way_out}")
    return Release(name, release_id, manifest, load_status(store, folder))


def find_release(store: Store, reference: str) -> Release:
    return load_release(store, *resolve(store, reference))


def listing(store: Store, release: Release) -> Listing:
    latest = load_latest(store, release.name)
    is_latest = latest is not None and latest.release == release.id
    states = {
        "latest": is_latest,
        "promoted": is_latest and release.status.promoted,
        "rolled back": latest and release.id in latest.held_back,
        "refused": release.refusals,
        "deprecated": release.status.deprecated,
        "damaged": release.status.damaged,
    }
    return Listing(
        name=release.name,
        id=release.id,
        release=store.locate(release.folder),
        states=[state for state, holds in states.items() if holds],
        created=release.manifest.created,
        size=sum(file.size for file in release.manifest.all_files),
        variants=[variant.name for variant in release.manifest.variants],
        refusals=release.refusals,
        deprecated=release.status.deprecated,
    )


def list_releases(store: Store, name: str | None = None) -> list[Listing]:
    """By name, then newest first."""
    names = store.folders(RELEASES)
    if name is not None and name not in names:
        raise _unknown(store, name, name, names)

    def listed(pair: tuple[str, str]) -> Listing:
        try:
            return listing(store, load_release(store, *pair))
        except (DamagedDocument, MissingKey, NewerDocument) as error:
            states = ["newer format" if isinstance(error, NewerDocument) else "damaged"]
            uri = store.locate(release_folder(*pair))
            return Listing(name=pair[0], id=pair[1], release=uri, states=states, problem=str(error))

    pairs = [
        (each, release) for each in ([name] if name else names) for release in published_ids(store, each)
    ]
    rows = store.each(listed, pairs)
    return sorted(rows, key=lambda row: (row.name, -row.created.timestamp() if row.created else 0))
