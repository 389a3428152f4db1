"""Watches a running job: keeps its record, log and lease fresh, and notices a cancellation."""

import os
import re
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Self

from cluster import settings
from cluster.documents import now
from cluster.errors import QuantfleetError
from cluster.graph import Graph, Task
from cluster.outputs import Done, Output
from cluster.store import Store
from jobs.running.results import JobResult
from jobs.tracking.records import (
    JobRecord,
    Lease,
    is_cancelled,
    job_key,
    log_part_key,
    save_record,
)
from jobs.tracking.tally import Tally

_REFRESH_SECONDS = 0.5


class Cancelled(BaseException):
    """Not an Exception, so that a nightly does not take it for one model's failure."""


class Display:
    """Where a job shows its progress. This one shows nothing; the command line has others."""

    def note(self, message: str) -> None:
        pass

    def show(self, record: JobRecord) -> None:
        pass


def without_secrets(text: str) -> str:
    """A library's error message may quote a credential."""
    for name, value in os.environ.items():
        if re.search(r"SECRET|TOKEN$|PASSWORD", name) and len(value) >= 12:
            text = text.replace(value, f"<{name}>")
    return text


class Monitor:
    def __init__(self, store: Store, record: JobRecord, display: Display) -> None:
        self.job, self.tally = record.job, Tally()
        self.address, self.device = record.address, record.device
        self._store, self._display, self._pending = store, display, record
        self._heartbeat_seconds = settings.seconds("QUANTFLEET_HEARTBEAT", 2)
        update = {"status": "running", "started": now(), "lost_after_seconds": 30 * self._heartbeat_seconds}
        self._record = record.model_copy(update=update)
        submitters_lease = store.load(job_key(self.job, "lease.json"), Lease)
        self._lease = submitters_lease or Lease(results=[], blobs=[], folders=[])
        self._lines: list[str] = []
        self._log_parts = len(store.entries(job_key(self.job, "log")))  # The submitter may have begun it.
        self._refreshed_at = 0.0
        self._stopping, self._cancelled = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._keep_beating, daemon=True)

    def __enter__(self) -> Self:
        self._beat()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._thread.join()

    def _keep_beating(self) -> None:
        while not self._stopping.wait(self._heartbeat_seconds):
            with suppress(QuantfleetError):  # The tasks meet the same trouble, and report it.
                self._beat()

    def _beat(self) -> None:
        self._flush_log()
        save_record(self._store, self._record.model_copy(update={"heartbeat": now()}))
        if is_cancelled(self._store, self.job):
            self._cancelled.set()

    def _flush_log(self) -> None:
        if count := len(self._lines):
            text = "".join(self._lines[:count]).encode(errors="replace")
            self._store.write(log_part_key(self.job, self._log_parts), [text], durable=False)
            del self._lines[:count]
            self._log_parts += 1

    def hand_over(self) -> None:
        """Call this after leaving the `with` block, to leave the job pending for its driver."""
        self._flush_log()
        save_record(self._store, self._pending.model_copy(update={"heartbeat": now()}))

    def end(self, result: JobResult) -> JobResult:
        """Call this after leaving the `with` block, so that no heartbeat can follow the last record."""
        if result.error:
            result = result.model_copy(update={"error": without_secrets(result.error)})
        self._refresh()
        self.log(f"Job {result.status}. {result.error or result.release or ''}")
        record = self._record.ending(result)
        try:
            self._flush_log()
            save_record(self._store, record)
        except QuantfleetError as error:
            self._display.note(f"The job's record could not be updated. {error}")
        assert record.result is not None
        return record.result

    def log(self, message: str) -> None:
        self._lines.append(f"{now():%Y-%m-%d %H:%M:%S} {without_secrets(message).strip()}\n")

    def note(self, message: str) -> None:
        self.log(message)
        self._display.note(without_secrets(message))

    def extend_lease(self, **additions: set[str]) -> None:
        grown = {field: sorted(more.union(getattr(self._lease, field))) for field, more in additions.items()}
        if (lease := self._lease.model_copy(update=grown)) != self._lease:
            self._store.save(job_key(self.job, "lease.json"), lease, durable=False)
            self._lease = lease

    def starting(self, graph: Graph) -> None:
        blobs = {blob.sha256 for node in graph.nodes.values() for blob in node.blobs}
        self.extend_lease(results=set(graph.nodes), blobs=blobs)

    def planned(self, batches: Mapping[Task, list[Output]]) -> None:
        self.tally.plan(batches)
        self._refresh()

    def finished(self, task: Task, done: Done) -> None:
        self.tally.finish(task, done)
        self.log(f"{task}: {done.seconds:.1f} s on node {done.node[:12]}")

    def _refresh(self) -> None:
        progress = {"stages": self.tally.stages(), "seconds_left": self.tally.seconds_left()}
        building = {"building": list(self.tally.prices), "device": self.device}
        self._record = self._record.model_copy(update={**progress, **building, "heartbeat": now()})
        self._display.show(self._record)
        self._refreshed_at = time.monotonic()

    def check_cancelled(self) -> None:
        if self._cancelled.is_set():
            raise Cancelled

    def tick(self) -> None:
        self.check_cancelled()
        if time.monotonic() - self._refreshed_at > _REFRESH_SECONDS:
            self._refresh()
