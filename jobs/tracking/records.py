"""Job records. They live in the store, so they outlive the cluster and need no Ray to read."""

import re
import secrets
from collections.abc import Container
from datetime import datetime, timedelta
from typing import Literal

from cluster.documents import DamagedDocument, Document, NewerDocument, Value, now
from cluster.errors import InputError
from cluster.store import Store
from cluster.store.marker import JOB_ID
from jobs.running.results import JobResult, Status, TaskCounts

JOBS = "jobs"
JobKind = Literal["quantize", "imatrix", "eval", "repack", "nightly"]
Unreadable = DamagedDocument | NewerDocument


class StageRecord(Value):
    planned: int  # Tasks found missing so far. It grows as a job learns its keys.
    ran: int
    cached: int
    task_seconds: float
    expected_seconds: float = 0  # What the assumed rates gave the same tasks. Later estimates learn from it.
    gpu_tasks: int
    nodes: list[str]


class JobRecord(Document):
    way_out = "No release depends on it. Submit the job again if it did not finish."

    job: str
    kind: JobKind
    name: str
    status: Status
    address: str | None  # A cluster's, `inline`, or None for embedded Ray.
    retry_of: str | None
    submitted: datetime
    started: datetime | None = None
    ended: datetime | None = None
    heartbeat: datetime
    lost_after_seconds: float  # Without a heartbeat. A killed driver cannot record its own end.
    stages: dict[str, StageRecord] = {}
    device: str | None = None
    building: list[str] = []  # The models that have tasks under way.
    seconds_left: float | None = None
    result: JobResult | None = None

    @property
    def is_active(self) -> bool:
        return self.status in ("pending", "running")

    @property
    def seconds(self) -> float:
        return ((self.ended or self.heartbeat) - self.started).total_seconds() if self.started else 0

    @property
    def tasks(self) -> TaskCounts:
        stages = self.stages.values()
        return TaskCounts(ran=sum(s.ran for s in stages), cached=sum(s.cached for s in stages))

    @property
    def is_overdue(self) -> bool:
        return self.is_active and now() - self.heartbeat > timedelta(seconds=self.lost_after_seconds)

    def ending(self, result: JobResult) -> "JobRecord":
        result = result.model_copy(update={"tasks": self.tasks})
        ended = {"status": result.status, "ended": now(), "result": result}
        return self.model_copy(update={**ended, "building": [], "seconds_left": None})


class Lease(Document):
    """What a job uses. `gc` keeps it while the job runs, and for the retention time after."""

    way_out = "Remove it once its job has ended, or wait until `gc` takes that job."

    results: list[str]
    blobs: list[str]
    folders: list[str]


class Cancellation(Document):
    asked: datetime


def new_job_id() -> str:
    return f"{now():%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"


def job_key(job: str, name: str) -> str:
    return f"{JOBS}/{job}/{name}"


def save_record(store: Store, record: JobRecord) -> None:
    store.save(job_key(record.job, "record.json"), record, durable=not record.is_active)


def load_record(store: Store, job: str) -> JobRecord | None:
    record = store.load(job_key(job, "record.json"), JobRecord)
    return record.model_copy(update={"status": "lost"}) if record and record.is_overdue else record


def job_ids(store: Store) -> list[str]:
    """Newest first."""
    return [name for name in reversed(store.folders(JOBS)) if JOB_ID.fullmatch(name)]


def list_records(
    store: Store, limit: int | None = None, skip: Container[str] = ()
) -> tuple[list[JobRecord], dict[str, Unreadable]]:
    """The records, newest first, and by job the reason why each other one cannot be read."""

    def read(job: str) -> JobRecord | Unreadable | None:
        try:
            return load_record(store, job)
        except (DamagedDocument, NewerDocument) as error:
            return error

    wanted = [job for job in job_ids(store)[:limit] if job not in skip]
    found = dict(zip(wanted, store.each(read, wanted), strict=True))
    records = [each for each in found.values() if isinstance(each, JobRecord)]
    unreadable = {job: each for job, each in found.items() if isinstance(each, Unreadable)}
    return sorted(records, key=lambda record: record.submitted, reverse=True), unreadable


def find_record(store: Store, job: str) -> JobRecord:
    """`job` is an id, or the end of exactly one."""
    matches = (
        [job] if JOB_ID.fullmatch(job) else [name for name in job_ids(store) if job and name.endswith(job)]
    )
    if len(matches) > 1:
        raise InputError(f"{len(matches)} job ids end in {job!r}. Give more of the id.")
    if not matches or (record := load_record(store, matches[0])) is None:
        raise InputError(
            f"There is no job {job!r} in {store.uri}. `quantfleet list` shows the jobs of a --store."
        )
    return record


def ask_to_cancel(store: Store, job: str) -> None:
    store.save(job_key(job, "cancel.json"), Cancellation(asked=now()))


def is_cancelled(store: Store, job: str) -> bool:
    return store.stat(job_key(job, "cancel.json")) is not None


def log_part_key(job: str, number: int) -> str:
    return job_key(job, f"log/{number:06}.txt")


def read_log(store: Store, job: str, first_part: int = 0) -> list[str]:
    """The log is in numbered parts, since an S3 object cannot grow."""
    keys = [e.key for e in store.entries(job_key(job, "log")) if re.search(r"/\d+\.txt$", e.key)][first_part:]
    return [part.decode(errors="replace") for part in store.each(store.read, keys)]
