"""Puts a release in the store: files, cards, status, the manifest, then `latest`."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from pydantic import ConfigDict

from cluster.blobs import Blob
from cluster.documents import DamagedDocument, Document
from cluster.graph import Graph, Task
from cluster.outputs import Ref
from cluster.store import Store
from jobs.graphs import needs
from jobs.releases.cards import render_cards
from jobs.releases.latest import ReleaseStatus, latest_release, load_latest, move_latest, set_status
from jobs.releases.layout import check_layout, deletion_key, draft_key, manifest_key, release_folder
from jobs.releases.manifest import MANIFEST_NAME, File, Manifest
from workers.stages.publish import PlaceFile

_SMALL_FILE = 2**24
DELETION_SECONDS = 300  # A marker older than this was left by a `gc` that died.


class ReleaseDraft(Document):
    """The bytes that every job with this release's id will write.

    Racing jobs differ in `job` and `created`, and perhaps in the library that draws the plot.
    """

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    manifest: bytes
    cards: dict[str, bytes]


@dataclass(frozen=True)
class Publication:
    manifest: Manifest  # As stored, so perhaps an earlier job's.
    previous: Manifest | None  # What `latest` named before.
    is_new: bool
    changed: bool  # Whether `latest` moved.
    refusals: list[str]
    warnings: list[str]


def wait_for_deletion(store: Store, folder: str, pause: Callable[[], None]) -> None:
    """Wait while `gc` removes a folder. Lease it first: then `gc` sees the lease, or this sees its marker."""
    while (marker := store.stat(deletion_key(folder))) and time.time() - marker.modified < DELETION_SECONDS:
        pause()
        time.sleep(1)


def add_placements(
    graph: Graph, store: Store, folder: str, files: list[File], makers: Mapping[str, Ref]
) -> list[Ref]:
    """Writes are atomic and checked, so a file that is there is whole. `makers` are by the file's SHA-256."""
    refs = []
    for file in files:
        entry = store.stat(key := f"{folder}/{file.path}")
        if entry is None or entry.size != file.size:
            label = file.path if file.size > _SMALL_FILE or file.path.endswith(".gguf") else "small files"
            source = makers.get(file.sha256) or Blob(sha256=file.sha256, size=file.size)
            output = PlaceFile(file=source, sha256=file.sha256, size=file.size, destination=key)
            refs.append(graph.add(output, Task("publish", label, needs.COPYING)))
    return refs


def latest_manifest(store: Store, name: str) -> Manifest | None:
    """None too if it is damaged, which must not keep a sound release from replacing it."""
    release = latest_release(store, name)
    try:
        return store.load(manifest_key(name, release), Manifest) if release else None
    except DamagedDocument:
        return None


def _write_cards(store: Store, folder: str, manifest: Manifest) -> bytes:
    """Return the manifest that the cards describe."""
    data = manifest.to_bytes()
    draft = store.create(draft_key(folder), ReleaseDraft(manifest=data, cards=render_cards(manifest, data)))
    for name, content in draft.cards.items():
        store.write(f"{folder}/{name}", [content])
    return draft.manifest


def _about_latest(store: Store, manifest: Manifest, status: ReleaseStatus) -> list[str]:
    """Why `latest` did not move, where that is not plain."""
    latest = load_latest(store, manifest.name)
    is_latest = latest is not None and latest.release == manifest.id
    label = f"{manifest.name}@{manifest.id}"
    if status.refusals:
        return [f"`latest` already named {label}, and still does. Promote another."] if is_latest else []
    if status.deprecated:
        outcome = "`latest` still names it" if is_latest else "`latest` did not move"
        return [f"{label} is deprecated ({status.deprecated}), and {outcome}."]
    if latest and manifest.id in latest.held_back:
        return [
            f"{label} was rolled back, so `latest` did not move. "
            f"Change the inputs, or run `quantfleet releases promote {label}`."
        ]
    return [] if is_latest else ["`latest` names a release that was chosen after this job read its inputs."]


def _about_replacing(previous: Manifest | None, manifest: Manifest) -> list[str]:
    old, new = (previous or manifest).source, manifest.source
    if (old.id, old.parameters) == (new.id, new.parameters):
        return []
    return [f"{manifest.name} was a release of another model, {old.id}. Consider --name."]


def publish(
    store: Store, manifest: Manifest, pinned_at: datetime, further_refusals: Sequence[str] = ()
) -> Publication:
    """Call this with the release's folder leased and its files placed. Running it twice is harmless."""
    check_layout(manifest)
    folder = release_folder(manifest.name, manifest.id)
    key = f"{folder}/{MANIFEST_NAME}"
    stored = store.load(key, Manifest)
    is_new, data = stored is None, b""
    if stored is None:
        data = _write_cards(store, folder, manifest)
        stored = Manifest.from_bytes(data, store.locate(draft_key(folder)))
    inherited = [f"{reason} (as job {stored.job} found for the same files)" for reason in stored.refusals]
    refusals = list(dict.fromkeys([*(manifest.refusals or inherited), *further_refusals]))
    status = set_status(store, folder, refusals=refusals)
    if is_new:
        store.swap(key, data, None)
    is_latest = latest_release(store, manifest.name) == manifest.id
    previous = stored if is_latest else latest_manifest(store, manifest.name)
    changed = not (refusals or status.deprecated) and move_latest(store, stored, manifest.job, pinned_at)
    warnings = _about_replacing(previous, stored) if changed else _about_latest(store, stored, status)
    return Publication(stored, previous, is_new, changed, refusals, warnings)
