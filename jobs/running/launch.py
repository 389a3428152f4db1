"""Records a planned job and starts its driver: here, in the background, or on a cluster."""

import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from cluster.documents import now
from cluster.errors import InputError
from cluster.ray_jobs import RayJobs
from cluster.store import Store
from cluster.store.marker import connect_store, store_uri
from jobs.planner.plan import Plan
from jobs.running.execute import execute, stopped
from jobs.running.results import JobFailed, JobResult, NightlyEntry
from jobs.running.submission import our_version, store_submission
from jobs.tracking.follow import follow
from jobs.tracking.monitor import Display, Monitor
from jobs.tracking.records import JobKind, JobRecord, new_job_id

_DRIVER_START_SECONDS = 900  # Ray gives up on a job that has not started by then.


@dataclass(frozen=True)
class Destination:
    store: Store
    cluster: RayJobs | None


def reach(store: str | os.PathLike[str] | None, address: str | None) -> Destination:
    """Check the store and the cluster before anything slow is done."""
    address = address or os.environ.get("QUANTFLEET_ADDRESS")
    if address and not (store or os.environ.get("QUANTFLEET_STORE")):
        raise InputError(
            "A cluster cannot see the default store. Pass --store s3://BUCKET/PREFIX, or a shared folder."
        )
    cluster = RayJobs(address) if address else None
    if cluster:
        cluster.check_access()
    return Destination(connect_store(store_uri(store), create=False, for_jobs=True), cluster)


def _start_driver(to: Destination, job: str) -> None:
    arguments = ["-P", "-m", "jobs.detached", to.store.uri, job, our_version()]
    if to.cluster:
        to.cluster.submit(job, [*arguments, "cluster"])
        return
    quiet = subprocess.DEVNULL
    command = [sys.executable, *arguments, "embedded"]
    subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True)


def launch(
    kind: JobKind,
    name: str,
    plans: Sequence[Plan],
    to: Destination,
    *,
    detach: bool,
    display: Display,
    refused: Sequence[NightlyEntry] = (),
    retry_of: str | None = None,
) -> JobResult:
    store = connect_store(to.store.uri, create=True)
    record = JobRecord(
        job=new_job_id(),
        kind=kind,
        name=name,
        status="pending",
        address=to.cluster.address if to.cluster else None,
        retry_of=retry_of,
        submitted=now(),
        heartbeat=now(),
        lost_after_seconds=_DRIVER_START_SECONDS,
    )
    display.note(f"Job {record.job}")
    monitor = Monitor(store, record, display)
    try:
        with monitor:  # The heartbeat keeps the lease alive during a long upload.
            nightly = refused if kind == "nightly" else None
            store_submission(store, plans, nightly, monitor, upload_weights=to.cluster is not None)
        monitor.hand_over()
        if to.cluster or detach:
            _start_driver(to, record.job)
    except BaseException as cause:
        raise JobFailed(monitor.end(stopped(record.job, cause))) from None
    if detach:
        return JobResult(job=record.job, status="pending")
    result = (
        follow(store, record.job, to.cluster, display)
        if to.cluster
        else execute(store, record, display, plans=plans)
    )
    if result.status not in ("succeeded", "pending", "running"):
        raise JobFailed(result)
    return result
