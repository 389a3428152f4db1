"""Deletes old releases, old jobs, and the cache that no recent job used.

It trusts leases, which it reads again as it goes. If it still takes a blob from under a job that has just
begun, the job makes that blob again.
"""

import re
import time
from collections import deque
from collections.abc import Sequence
from datetime import datetime
from itertools import groupby
from typing import Literal

from cluster.blobs import BLOBS
from cluster.cache import RESULTS
from cluster.documents import DamagedDocument, Document, NewerDocument, Value
from cluster.errors import InputError, MissingKey
from cluster.store import Entry, Store
from cluster.store.marker import MARKER_KEY, is_store
from jobs.maintenance.in_use import InUse
from jobs.planner.target import TYPE_FILE
from jobs.policy.mixes import MIXES
from jobs.releases.catalog import load_release, release_ids
from jobs.releases.latest import UNKNOWN_STATUS, latest_release, load_status
from jobs.releases.layout import (
    GENERATED,
    RELEASE_ID,
    RELEASES,
    SUMS,
    deletion_key,
    draft_key,
    release_folder,
    status_key,
)
from jobs.releases.manifest import MANIFEST_NAME, Manifest
from jobs.releases.mending import mend_latest, sound_manifest
from jobs.releases.publish import DELETION_SECONDS
from jobs.tracking.records import JOBS, job_ids
from workers.sources.resolve import LICENCE, is_side_file
from workers.tensors import FLOAT_TYPES

_LEAST_BATCH = 500
# A store may hold other people's files, so only keys of these forms are ever deleted.
_SHA256 = "[0-9a-f]{64}"
_CACHE_KEY = rf"{RESULTS}/[a-z-]+/{_SHA256}\.json|{BLOBS}/(?P<start>..)/(?=(?P=start)){_SHA256}"
_JOB_KEY = rf"{JOBS}/[^/]+/((record|lease|submission|cancel|summary)\.json|summary\.md|log/\d{{6}}\.txt)"
_UPLOAD_KEY = rf"{_CACHE_KEY}|({RELEASES}|imatrices)/[^/]+/{RELEASE_ID}/.+\.(gguf|safetensors|json|dat)"


class Removed(Value):
    count: int
    size: int


class GcReport(Value):
    dry_run: bool
    removed: dict[str, Removed]
    releases: list[str]
    warnings: list[str] = []


def _latest(store: Store, name: str, in_use: InUse, dry_run: bool) -> str | Literal[False] | None:
    """False if it is in doubt. Then no release of the name goes, so that a person can see to it first."""
    try:
        repairs = len(store.repairs)
        if not dry_run:
            mend_latest(store, name)
        return latest_release(store, name) if len(store.repairs) == repairs else False
    except (DamagedDocument, NewerDocument) as error:
        in_use.warn(f"{error} Every release of {name} is kept.")
        return False


def _surplus_releases(store: Store, name: str, keep: int, in_use: InUse, dry_run: bool) -> list[str]:
    """Ids of old releases, and of folders that a failed job left without a manifest."""
    ids = [release for release in release_ids(store, name) if re.fullmatch(RELEASE_ID, release)]
    latest = _latest(store, name, in_use, dry_run) if ids else None
    if latest is False:
        return []
    kept = {latest}
    good: list[tuple[datetime, str]] = []
    flawed: list[tuple[datetime, str]] = []  # Counted apart, so that bad nights cost no good release.
    for release in ids:
        is_leased = in_use.holds(folder := release_folder(name, release))
        try:
            if not dry_run:
                sound_manifest(store, folder, was_published=release == latest or not is_leased)
            found = load_release(store, name, release)
            if found.status.deprecated == UNKNOWN_STATUS.deprecated:
                kept.add(release)
            (flawed if found.cautions else good).append((found.manifest.created, release))
        except MissingKey as error:
            if not is_leased and store.stat(f"{folder}/{SUMS}"):  # Sums are written once the files are whole.
                kept.add(release)
                in_use.warn(f"{error} The release is kept.")
        except (DamagedDocument, NewerDocument) as error:
            kept.add(release)  # Its files may be sound, so a person should decide.
            in_use.warn(f"{error} The release is kept.")
    kept |= {release for group in (good, flawed) for _, release in sorted(group, reverse=True)[:keep]}
    return [release for release in ids if release not in kept]


def _release_files(store: Store, name: str, folder: str) -> list[Entry]:
    """Those that the manifest lists. Without one, go by file names, and only if some are of our weights."""
    found = {entry.key.removeprefix(f"{folder}/"): entry for entry in store.entries(folder)}
    if manifest := store.load(f"{folder}/{MANIFEST_NAME}", Manifest):
        ours = [*GENERATED, *(file.path for file in manifest.all_files)]
    else:
        stem = rf"(model|{re.escape(name)}-\1(-({'|'.join(MIXES)}))?)(-\d{{5}}-of-\d{{5}})?"
        projector = rf"mmproj-{re.escape(name)}-({'|'.join(FLOAT_TYPES)})\.gguf"
        form = rf"([^/]+)/{stem}\.(gguf|safetensors)|repacked/[^/]+\.safetensors|{projector}"
        weights = [path for path in found if re.fullmatch(form, path)]
        folders = {path.split("/")[0] for path in weights}
        within = {path: path.split("/", 1)[-1] for path in found if path.split("/")[0] in folders}
        beside = [path for path, side in within.items() if is_side_file(side) or side == TYPE_FILE]
        ours = [*GENERATED, *beside, *filter(LICENCE.fullmatch, found), *weights] if weights else []
    return [found[path] for path in dict.fromkeys(ours) if path in found]


def _release_entries(store: Store, name: str, folder: str) -> list[Entry]:
    """In the order of deletion. What remains must never pass for a release, or for one to be mended."""
    # A deprecation or rollback stays: the same inputs would make the same release again.
    status = load_status(store, folder)
    keys = [draft_key(folder), *([] if status.deprecated or status.is_rolled_back else [status_key(folder)])]
    entries = [*filter(None, map(store.stat, keys)), *_release_files(store, name, folder)]
    first = [draft_key(folder), f"{folder}/{SUMS}", f"{folder}/{MANIFEST_NAME}"]
    return sorted(entries, key=lambda entry: first.index(entry.key) if entry.key in first else len(first))


def _remove_releases(store: Store, keep: int, in_use: InUse, dry_run: bool) -> dict[str, list[Entry]]:
    """A job leases a folder, then looks for our marker. So one of the two always sees the other."""
    waiting = deque(
        (name, folder)
        for name in store.folders(RELEASES)
        for release in _surplus_releases(store, name, keep, in_use, dry_run)
        if not in_use.holds(folder := release_folder(name, release))
    )
    if dry_run:
        return {folder: _release_entries(store, name, folder) for name, folder in waiting}
    removed = {}
    while waiting:
        # One look at the leases serves many releases, but jobs heed a marker only for so long.
        deadline = time.monotonic() + DELETION_SECONDS / 2
        marked = deque(waiting.popleft() for _ in range(min(len(waiting), _LEAST_BATCH)))
        try:
            store.each(lambda item: store.save(deletion_key(item[1]), Document()), marked)
            in_use.refresh()
            while marked:
                name, folder = marked[0]
                latest = latest_release(store, name)
                if not in_use.holds(folder) and not (latest and folder == release_folder(name, latest)):
                    removed[folder] = _release_entries(store, name, folder)
                    for entry in removed[folder]:
                        store.delete(entry.key)
                store.delete(deletion_key(marked.popleft()[1]))
                if time.monotonic() > deadline:
                    break
        finally:
            store.each(store.delete, [deletion_key(folder) for _, folder in marked])
        waiting.extendleft(reversed(marked))
    return removed


def _own_entries(store: Store, folder: str, form: str) -> list[Entry]:
    return [entry for entry in store.entries(folder) if re.fullmatch(form, entry.key)]


def _remove_cache(store: Store, folder: str, in_use: InUse, dry_run: bool) -> list[Entry]:
    candidates = [entry for entry in _own_entries(store, folder, _CACHE_KEY) if in_use.is_garbage(entry)]
    if dry_run:
        return candidates
    removed, start = [], 0
    while start < len(candidates):
        # Batches as long as the work of reading the leases keep that work linear in all.
        end = start + max(_LEAST_BATCH, in_use.refresh())
        batch = [entry for entry in candidates[start:end] if in_use.is_garbage(entry)]
        store.each(store.delete, [entry.key for entry in batch])
        removed += batch
        start = end
    return removed


def _remove_jobs(store: Store, in_use: InUse, dry_run: bool) -> list[list[Entry]]:
    known = set(job_ids(store))
    entries = _own_entries(store, JOBS, _JOB_KEY)
    by_job = [(job, list(files)) for job, files in groupby(entries, lambda entry: entry.key.split("/")[1])]
    in_use.refresh()
    unused = known - in_use.jobs
    old = [
        files
        for job, files in by_job
        if job in unused and all(file.modified < in_use.before for file in files)
    ]
    if not dry_run:
        store.each(store.delete, [entry.key for files in old for entry in files])
    return old


def _total(groups: Sequence[Sequence[Entry]]) -> Removed:
    return Removed(count=len(groups), size=sum(entry.size for group in groups for entry in group))


def collect_garbage(store: Store, *, keep_releases: int, keep_days: float, dry_run: bool) -> GcReport:
    if not is_store(store):
        raise InputError(f"{store.uri} is not a quantfleet store: it has no {MARKER_KEY}. Check --store.")
    in_use = InUse(store, keep_days)
    surplus = _remove_releases(store, keep_releases, in_use, dry_run)
    releases = {folder: entries for folder, entries in surplus.items() if entries}
    in_use.keys |= set(map(draft_key, releases))  # Counted with their releases, in a dry run too.
    removed = {
        "releases": _total(list(releases.values())),
        # Records go before blobs, so that none is left naming a blob that is gone.
        "results": _total([[entry] for entry in _remove_cache(store, RESULTS, in_use, dry_run)]),
        "blobs": _total([[entry] for entry in _remove_cache(store, BLOBS, in_use, dry_run)]),
        "jobs": _total(_remove_jobs(store, in_use, dry_run)),
    }
    # A job that begins now has no lease on what it is writing.
    before = min(in_use.before, time.time() - 3600)
    unfinished = store.clear_unfinished_writes(before, dry_run=dry_run, keys=_UPLOAD_KEY)
    removed["unfinished writes"] = Removed(count=unfinished, size=0)
    uris, warnings = [store.locate(folder) for folder in releases], [*in_use.warnings, *store.repairs]
    return GcReport(dry_run=dry_run, removed=removed, releases=uris, warnings=warnings)
