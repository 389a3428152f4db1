"""Records a planned job and starts its driver: here, in the background, or on a cluster."""

import os
import subprocess
import sys
from collections.abc import Sequence

from cluster.documents import now
from cluster.errors import InputError
from cluster.pool import INLINE, is_inline
from cluster.ray_jobs import RayJobs
from cluster.store.marker import StoreLocation, connect_store
from jobs.planner.plan import Plan
from jobs.running.execute import execute, stopped
from jobs.running.results import JobFailed, JobResult, NightlyEntry
from jobs.running.submission import our_version, store_submission
from jobs.tracking.follow import follow
from jobs.tracking.monitor import Display, Monitor
from jobs.tracking.records import JobKind, JobRecord, new_job_id

_DRIVER_START_SECONDS = 900  # Ray gives up on a job that has not started by then.


class Launcher:
    """Making one checks the store and the cluster, so do that before anything slow."""

    def __init__(
        self, store: StoreLocation, address: str | None, detach: bool, display: Display | None
    ) -> None:
        address = address or os.environ.get("QUANTFLEET_ADDRESS")
        self.is_inline = is_inline(address)
        address = None if self.is_inline else address
        if address and not (store or os.environ.get("QUANTFLEET_STORE")):
            raise InputError(
                "A cluster cannot see the default store. Pass --store s3://BUCKET/PREFIX, or a shared folder."
            )
        self.cluster = RayJobs(address) if address else None
        if self.cluster:
            self.cluster.check_access()
        self.store_uri = connect_store(store, for_jobs=True).uri
        self.detach, self.display = detach, display or Display()

    def _start_driver(self, job: str) -> None:
        arguments = ["-P", "-m", "jobs.detached", self.store_uri, job, our_version()]
        if self.cluster:
            self.cluster.submit(job, [*arguments, "cluster"])
            return
        quiet = subprocess.DEVNULL
        command = [sys.executable, *arguments, "embedded"]
        subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True)

    def launch(
        self,
        kind: JobKind,
        name: str,
        plans: Sequence[Plan],
        refused: Sequence[NightlyEntry] = (),
        retry_of: str | None = None,
    ) -> JobResult:
        store, cluster, display = connect_store(self.store_uri, create=True), self.cluster, self.display
        record = JobRecord(
            job=new_job_id(),
            kind=kind,
            name=name,
            status="pending",
            address=cluster.address if cluster else INLINE if self.is_inline else None,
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
                store_submission(store, plans, nightly, monitor, upload_weights=cluster is not None)
            monitor.hand_over()
            if cluster or self.detach:
                self._start_driver(record.job)
        except BaseException as cause:
            raise JobFailed(monitor.end(stopped(record.job, cause))) from None
        if self.detach:
            return JobResult(job=record.job, status="pending", warnings=store.repairs)
        if cluster:
            result = follow(store, record.job, cluster, display).with_warnings(store.repairs)
        else:
            result = execute(store, record, display, plans=plans)
        if result.status not in ("succeeded", "pending", "running"):
            raise JobFailed(result)
        return result
