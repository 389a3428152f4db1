"""What running and recent jobs have leased, which `gc` must keep."""

from datetime import timedelta

from cluster.blobs import blob_key
from cluster.cache import Cache, result_key
from cluster.documents import DamagedDocument, NewerDocument, now
from cluster.store import Entry, Store
from jobs.releases.layout import draft_key
from jobs.tracking.records import JobRecord, Lease, Unreadable, job_key, list_records

_CLOCK_SKEW_SECONDS = 60


class InUse:
    def __init__(self, store: Store, keep_days: float) -> None:
        self._store, self._cache = store, Cache(store)
        self._cutoff = now() - timedelta(days=keep_days)
        self.jobs: set[str] = set()
        self.keys: set[str] = set()
        self.before = self._cutoff.timestamp()  # Nothing written since is garbage.
        self.warnings: list[str] = []
        self._folders: set[str] = set()
        self._ended: set[str] = set()
        self._is_known = True  # False once a job may be using anything at all.
        self.refresh()

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)

    def refresh(self) -> int:
        """Returns how many jobs and leased keys it had to go through."""
        records, unreadable = list_records(self._store, skip=self._ended)
        work = len(self._ended) + len(records) + sum(map(self._take, records))
        work += sum(self._take_unreadable(job, error) for job, error in unreadable.items())
        self.keys |= set(map(draft_key, self._folders))
        return work

    def _take(self, record: JobRecord) -> int:
        if record.is_active:
            # A task writes its blobs before the record that names them.
            self.before = min(self.before, record.submitted.timestamp() - _CLOCK_SKEW_SECONDS)
        else:
            self._ended |= {record.job} if record.result else set()
            if (record.ended or record.heartbeat) < self._cutoff:
                return 0
        return self._keep(record.job, record.is_active)

    def _take_unreadable(self, job: str, error: Unreadable) -> int:
        if isinstance(error, NewerDocument):
            self.jobs.add(job)
            self._cannot_tell(error)
            return 0
        # A running job writes its record every few seconds, so this one ended when the file last changed.
        entry = self._store.stat(job_key(job, "record.json"))
        self.warn(str(error))
        return self._keep(job, is_active=True) if entry and entry.modified >= self._cutoff.timestamp() else 0

    def _cannot_tell(self, error: Unreadable) -> None:
        self._is_known = False
        self.warn(f"{error} That job may use anything, so no release or cache is deleted while it is kept.")

    def _keep(self, job: str, is_active: bool) -> int:
        self.jobs.add(job)
        try:
            if (lease := self._store.load(job_key(job, "lease.json"), Lease)) is None:
                return 0
            made = self._cache.find(lease.results).values()
        except (DamagedDocument, NewerDocument) as error:
            self._cannot_tell(error)
            return 0
        digests = {*lease.blobs, *(blob.sha256 for result in made for blob in result.blobs)}
        self.keys |= {*map(result_key, lease.results), *map(blob_key, digests)}
        self._folders |= set(lease.folders) if is_active else set()
        return len(lease.results) + len(lease.blobs)

    def holds(self, folder: str) -> bool:
        return folder in self._folders or not self._is_known

    def is_garbage(self, entry: Entry) -> bool:
        return self._is_known and entry.key not in self.keys and entry.modified < self.before
