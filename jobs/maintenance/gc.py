"""Deletes old releases, old jobs, and the cache that no recent job used.

It trusts leases, which it reads again as it goes. If it still takes a blob from under a job that has just
begun, the job makes that blob again.
"""

import re
import time
from collections import deque
from collections.abc import Sequence
from datetime import datetime, timedelta
from itertools import groupby

from cluster.blobs import BLOBS, blob_key
from cluster.cache import RESULTS, Cache, result_key
from cluster.documents import DamagedDocument, Document, Value, now
from cluster.errors import InputError, MissingKey
from cluster.store import Entry, Store
from cluster.store.marker import MARKER_KEY
from jobs.planner.target import TYPE_FILE
from jobs.releases.catalog import load_release
from jobs.releases.latest import latest_release, load_status
from jobs.releases.layout import GENERATED, RELEASES, deletion_key, draft_key, release_folder, status_key
from jobs.releases.manifest import MANIFEST_NAME, Manifest
from jobs.releases.publish import DELETION_SECONDS
from jobs.tracking.records import JOBS, Lease, job_ids, job_key, list_records
from workers.sources.resolve import LICENCE, is_side_file

_LEAST_BATCH = 500
_CLOCK_SKEW_SECONDS = 60
# A store may hold other people's files, so only keys of these forms are ever deleted.
_ID, _SHA256 = "[0-9a-f]{16}", "[0-9a-f]{64}"
_CACHE_KEY = rf"{RESULTS}/[a-z-]+/{_SHA256}\.json|{BLOBS}/(?P<start>..)/(?=(?P=start)){_SHA256}"
_JOB_KEY = rf"{JOBS}/[^/]+/((record|lease|submission|cancel|summary)\.json|summary\.md|log/\d{{6}}\.txt)"
_UPLOAD_KEY = rf"{_CACHE_KEY}|({RELEASES}|imatrices)/[^/]+/{_ID}/.+\.(gguf|safetensors|json|dat)"


class Removed(Value):
    count: int
    size: int


class GcReport(Value):
    dry_run: bool
    removed: dict[str, Removed]
    releases: list[str]


class _InUse:
    """What running and recent jobs have leased."""

    def __init__(self, store: Store, keep_days: float) -> None:
        self._store, self._cache = store, Cache(store)
        self.cutoff = now() - timedelta(days=keep_days)
        self.jobs: set[str] = set()
        self.keys: set[str] = set()
        self.folders: set[str] = set()
        self.before = self.cutoff.timestamp()  # Nothing written since is garbage.
        self._ended: set[str] = set()
        self.refresh()

    def refresh(self) -> int:
        """Returns how many jobs and leased keys it had to go through."""
        records = list_records(self._store, skip=self._ended)
        work = len(self._ended) + len(records)
        for record in records:
            if not record.is_active:
                self._ended |= {record.job} if record.result else set()
                if (record.ended or record.heartbeat) < self.cutoff:
                    continue
            self.jobs.add(record.job)
            if record.is_active:
                # A task writes its blobs before the record that names them.
                self.before = min(self.before, record.submitted.timestamp() - _CLOCK_SKEW_SECONDS)
            if lease := self._lease(record.job):
                work += len(lease.results) + len(lease.blobs)
                made = self._cache.find(lease.results).values()
                digests = {*lease.blobs, *(blob.sha256 for result in made for blob in result.blobs)}
                self.keys |= {*map(result_key, lease.results), *map(blob_key, digests)}
                self.folders |= set(lease.folders) if record.is_active else set()
        self.keys |= set(map(draft_key, self.folders))
        return work

    def _lease(self, job: str) -> Lease | None:
        try:
            return self._store.load(job_key(job, "lease.json"), Lease)
        except DamagedDocument:
            return None

    def is_garbage(self, entry: Entry) -> bool:
        return entry.key not in self.keys and entry.modified < self.before


def _surplus_releases(store: Store, name: str, keep: int) -> list[str]:
    """Ids of old releases, and of folders that a failed job left without a manifest."""
    ids = [release for release in store.folders(f"{RELEASES}/{name}") if re.fullmatch(_ID, release)]
    kept = {latest_release(store, name)} if ids else set()
    good: list[tuple[datetime, str]] = []
    flawed: list[tuple[datetime, str]] = []  # Counted apart, so that bad nights cost no good release.
    for release in ids:
        try:
            load_status(store, release_folder(name, release))  # It may be damaged, and have no manifest.
            found = load_release(store, name, release)
            (flawed if found.cautions else good).append((found.manifest.created, release))
        except MissingKey:
            continue
        except DamagedDocument:
            kept.add(release)  # Its files may be sound, so a person should decide.
    kept |= {release for group in (good, flawed) for _, release in sorted(group, reverse=True)[:keep]}
    return [release for release in ids if release not in kept]


def _release_files(store: Store, name: str, folder: str) -> list[Entry]:
    """Those that the manifest lists. Without one, go by file names, and only if some are of our weights."""
    found = {entry.key.removeprefix(f"{folder}/"): entry for entry in store.entries(folder)}
    if manifest := store.load(f"{folder}/{MANIFEST_NAME}", Manifest):
        ours = [*GENERATED, *(file.path for file in manifest.all_files)]
    else:
        stem = rf"(model|{re.escape(name)}-\1)(-\d{{5}}-of-\d{{5}})?"
        form = rf"([^/]+)/{stem}\.(gguf|safetensors)|repacked/[^/]+\.safetensors"
        weights = [path for path in found if re.fullmatch(form, path)]
        folders = {path.split("/")[0] for path in weights}
        within = {path: path.split("/", 1)[-1] for path in found if path.split("/")[0] in folders}
        beside = [path for path, side in within.items() if is_side_file(side) or side == TYPE_FILE]
        ours = [*GENERATED, *beside, *filter(LICENCE.fullmatch, found), *weights] if weights else []
    return [found[path] for path in dict.fromkeys(ours) if path in found]


def _release_entries(store: Store, name: str, folder: str) -> list[Entry]:
    """In the order of deletion. The manifest goes first, so that what remains is never a release."""
    # A deprecation stays: the same inputs would make the same release again.
    keys = [draft_key(folder), *([] if load_status(store, folder).deprecated else [status_key(folder)])]
    entries = [*filter(None, map(store.stat, keys)), *_release_files(store, name, folder)]
    return sorted(entries, key=lambda entry: entry.key != f"{folder}/{MANIFEST_NAME}")


def _remove_releases(store: Store, keep: int, in_use: _InUse, dry_run: bool) -> dict[str, list[Entry]]:
    """A job leases a folder, then looks for our marker. So one of the two always sees the other."""
    waiting = deque(
        (name, folder)
        for name in store.folders(RELEASES)
        for release in _surplus_releases(store, name, keep)
        if (folder := release_folder(name, release)) not in in_use.folders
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
                if folder not in in_use.folders and not (latest and folder == release_folder(name, latest)):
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


def _remove_cache(store: Store, folder: str, in_use: _InUse, dry_run: bool) -> list[Entry]:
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


def _remove_jobs(store: Store, in_use: _InUse, dry_run: bool) -> list[list[Entry]]:
    known = set(job_ids(store))
    entries = _own_entries(store, JOBS, _JOB_KEY)
    by_job = [(job, list(files)) for job, files in groupby(entries, lambda entry: entry.key.split("/")[1])]
    in_use.refresh()
    unused = known - in_use.jobs
    old = [files for job, files in by_job if job in unused and all(map(in_use.is_garbage, files))]
    if not dry_run:
        store.each(store.delete, [entry.key for files in old for entry in files])
    return old


def _total(groups: Sequence[Sequence[Entry]]) -> Removed:
    return Removed(count=len(groups), size=sum(entry.size for group in groups for entry in group))


def collect_garbage(store: Store, *, keep_releases: int, keep_days: float, dry_run: bool) -> GcReport:
    if store.stat(MARKER_KEY) is None:
        raise InputError(f"{store.uri} is not a quantfleet store: it has no {MARKER_KEY}. Check --store.")
    in_use = _InUse(store, keep_days)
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
    return GcReport(dry_run=dry_run, removed=removed, releases=[store.locate(folder) for folder in releases])
