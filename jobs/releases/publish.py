"""Puts a release in the store: files, cards, status, the manifest, then `latest`."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from cluster.blobs import Blob
from cluster.documents import DamagedDocument, now
from cluster.graph import Graph, Task
from cluster.outputs import Ref
from cluster.store import Store
from jobs.graphs import needs
from jobs.releases.cards import render_cards
from jobs.releases.failed_checks import standing_failures
from jobs.releases.latest import ReleaseStatus, load_latest, load_status, move_latest, set_status
from jobs.releases.layout import check_layout, deletion_key, draft_key, release_folder
from jobs.releases.manifest import MANIFEST_NAME, File, Manifest
from jobs.releases.mending import ReleaseDraft, latest_manifest, mend_pages, sound_manifest
from jobs.releases.verify import stored_digest
from workers.stages.publish import PlaceFile

_SMALL_FILE = 2**24
DELETION_SECONDS = 300  # A marker older than this was left by a `gc` that died.


@dataclass(frozen=True)
class Publication:
    manifest: Manifest  # As stored, so perhaps an earlier job's.
    previous: Manifest | None  # What `latest` named before.
    is_new: bool
    changed: bool  # Whether `latest` moved.
    refusals: list[str]
    warnings: list[str]
    dropped_variants: list[str]  # Those that `latest` had, and no longer has.


def wait_for_deletion(store: Store, folder: str, pause: Callable[[], None]) -> None:
    """Wait while `gc` removes a folder. Lease it first: then `gc` sees the lease, or this sees its marker."""
    while (marker := store.stat(deletion_key(folder))) and time.time() - marker.modified < DELETION_SECONDS:
        pause()
        time.sleep(1)


def _is_whole(store: Store, key: str, file: File, is_suspect: bool) -> bool:
    """Weights were checked as they were written, and are not read again without cause."""
    if (entry := store.stat(key)) is None or entry.size != file.size:
        return False
    is_of_a_model = "/" in file.path or file.path.startswith("mmproj-")
    is_weights = is_of_a_model and file.path.endswith((".gguf", ".safetensors"))
    return (is_weights and not is_suspect) or stored_digest(store, entry) == file.sha256


def files_to_place(store: Store, folder: str, files: list[File]) -> list[File]:
    suspects = load_status(store, folder).damaged
    return [f for f in files if not _is_whole(store, f"{folder}/{f.path}", f, f.path in suspects)]


def add_placements(graph: Graph, folder: str, files: list[File], makers: Mapping[str, Ref]) -> list[Ref]:
    """`makers` are by the file's SHA-256."""
    refs = []
    for file in files:
        label = file.path if file.size > _SMALL_FILE or file.path.endswith(".gguf") else "small files"
        source = makers.get(file.sha256) or Blob(sha256=file.sha256, size=file.size)
        output = PlaceFile(
            file=source, sha256=file.sha256, size=file.size, destination=f"{folder}/{file.path}"
        )
        refs.append(graph.add(output, Task("publish", label, needs.COPYING)))
    return refs


def _write_cards(store: Store, folder: str, manifest: Manifest) -> bytes:
    """Return the manifest that the cards describe."""
    data = manifest.to_bytes()
    ours = ReleaseDraft(manifest=data, cards=render_cards(manifest, data))

    def change(stored: ReleaseDraft | None) -> ReleaseDraft | None:
        return None if stored and stored.is_of(folder) else ours

    draft = store.revise(draft_key(folder), ReleaseDraft, change)[1] or ours
    for name, content in draft.cards.items():
        store.write(f"{folder}/{name}", [content])
    return draft.manifest


def _about_latest(store: Store, manifest: Manifest, status: ReleaseStatus) -> list[str]:
    """Why `latest` did not move, where that is not plain."""
    latest = None
    with suppress(DamagedDocument):  # No release has passed, so there was nothing to mend it from.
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


def _about_replacing(previous: Manifest, manifest: Manifest, dropped: list[str]) -> Iterator[str]:
    old, new = previous.source, manifest.source
    if (old.id, old.parameters) != (new.id, new.parameters):
        yield f"{manifest.name} was a release of another model, {old.id}. Consider --name."
    if dropped:
        yield (
            f"`latest` no longer has {', '.join(dropped)}. They are still in {previous.name}@{previous.id}. "
            "To keep them, name them in this job too."
        )


def publish(
    store: Store, manifest: Manifest, pinned_at: datetime, further_refusals: Sequence[str] = ()
) -> Publication:
    """Call this with the release's folder leased and its files placed. Running it twice is harmless."""
    check_layout(manifest)
    folder = release_folder(manifest.name, manifest.id)
    key = f"{folder}/{MANIFEST_NAME}"
    previous = latest_manifest(store, manifest.name, manifest.id)
    stored = previous if previous and previous.id == manifest.id else sound_manifest(store, folder)
    data = b""
    if stored:
        mend_pages(store, folder, stored)
    else:
        data = _write_cards(store, folder, manifest)
        stored = Manifest.from_bytes(data, store.locate(draft_key(folder)))
    standing, warnings = standing_failures(store, manifest)
    inherited = [f"{reason} (as job {stored.job} found for the same files)" for reason in stored.refusals]
    refusals = list(dict.fromkeys([*(manifest.refusals or inherited), *standing, *further_refusals]))
    status = set_status(store, folder, refusals=refusals, damaged=[])
    is_new = bool(data)
    if data and not store.swap(key, data, None) and store.read(key) != data:
        store.write(key, [data])
        store.note_repair(key)
        is_new = False
    changed = not (refusals or status.deprecated) and move_latest(store, stored, manifest.job, pinned_at)
    if changed and not is_new:
        set_status(store, folder, returned=now())
    kept = {variant.name for variant in stored.variants}
    dropped = (
        [each.name for each in previous.variants if each.name not in kept] if previous and changed else []
    )
    if changed:
        warnings += _about_replacing(previous or stored, stored, dropped)
    else:
        warnings += _about_latest(store, stored, status)
    return Publication(stored, previous, is_new, changed, refusals, warnings, dropped)
