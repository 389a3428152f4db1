"""Follows a job that runs elsewhere, through its record."""

import time

from cluster.errors import Unavailable
from cluster.ray_jobs import RayJobs
from cluster.store import Store
from jobs.running.results import JobResult
from jobs.tracking.monitor import Display
from jobs.tracking.records import JobRecord, find_record, save_record

POLL_SECONDS = 0.5


def _lost(record: JobRecord, cause: str, exit_code: int = 1) -> JobResult:
    advice = f"Finished tasks are kept: run the same command again, or `quantfleet retry {record.job}`."
    error = f"{cause} {advice}"
    return JobResult(job=record.job, status="lost", tasks=record.tasks, error=error, exit_code=exit_code)


def _look(store: Store, job: str, cluster: RayJobs) -> JobRecord:
    """The job's record, corrected by what the cluster knows of its driver."""
    try:
        end = cluster.driver_end(job)
    except Unavailable:
        return find_record(store, job)  # If the cluster is gone for good, the heartbeat will show it.
    record = find_record(store, job)  # Read second: a driver writes its record before it exits.
    if record.result:
        return record
    if end is None:  # The driver lives, however late its heartbeat looks by this machine's clock.
        return record.model_copy(update={"status": "running"}) if record.status == "lost" else record
    if record.status == "pending":
        error = f"The job's driver did not start. {end.last_words}"
        exit_code = 2 if end.exit_code == 2 else 1
        record = record.ending(JobResult(job=job, status="failed", error=error, exit_code=exit_code))
    else:
        record = record.ending(_lost(record, "The job's driver died on the cluster."))
    save_record(store, record)
    return record


def follow(store: Store, job: str, cluster: RayJobs, display: Display) -> JobResult:
    """Return when the job ends, or at Ctrl-C, which leaves it running."""
    try:
        while True:
            try:
                if not (record := _look(store, job, cluster)).is_active:
                    break
                display.show(record)
            except Unavailable as error:
                display.note(f"{error} The job goes on; still following it.")
            time.sleep(POLL_SECONDS)
    except KeyboardInterrupt:
        return JobResult(job=job, status="running")
    display.show(record)
    return record.result or _lost(record, "The job's driver has stopped sending heartbeats.")
