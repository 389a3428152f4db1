"""Runs a recorded job to its end, in whichever process is its driver."""

import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

from cluster.blobs import Blob
from cluster.cache import Cache, result_key
from cluster.errors import QuantfleetError
from cluster.pool import INLINE
from cluster.runner import Runner, Work
from cluster.store import Store
from jobs.planner.plan import Plan, make_plan
from jobs.running.driver import build
from jobs.running.results import REFUSED, JobResult, NightlyEntry
from jobs.running.submission import load_inputs, load_submission
from jobs.running.summary import NightlySummary, notify, summary_page
from jobs.tracking.monitor import Cancelled, Display, Monitor, without_secrets
from jobs.tracking.records import JobRecord, job_key

INTERRUPTED = 130
_REPAIRS_NAMED = 10  # Of the cache's records.


def _explain(error: Exception) -> str:
    text = str(error) if isinstance(error, QuantfleetError) else "".join(traceback.format_exception(error))
    return without_secrets(text)


def _nightly_entry(name: str, result: JobResult) -> NightlyEntry:
    details = result.model_dump(
        include={"release", "previous", "variants", "dropped_variants", "warnings", "error"}
    )
    if result.status == "refused":
        return NightlyEntry(name=name, status="refused", **details)
    is_built = result.changed or result.is_new
    return NightlyEntry(name=name, status="built" if is_built else "unchanged", **details)


def _conclude_nightly(store: Store, job: str, entries: list[NightlyEntry]) -> JobResult:
    summary = NightlySummary(job=job, models=sorted(entries, key=lambda entry: entry.name))
    keys = [job_key(job, "summary.json"), job_key(job, "summary.md")]
    store.save(keys[0], summary)
    store.write(keys[1], [summary_page(summary).encode()])
    failed, refused = ([e.name for e in summary.models if e.status == s] for s in ("failed", "refused"))
    errors = [
        f"{len(names)} of {len(entries)} models {outcome}: {', '.join(names)}."
        for outcome, names in (("failed", failed), ("had a release refused", refused))
        if names
    ]
    return JobResult(
        job=job,
        status="failed" if failed else "refused" if refused else "succeeded",
        changed=any(entry.status == "built" for entry in entries),
        models=summary.models,
        files=[store.locate(key) for key in keys],
        warnings=notify(summary),
        error=" ".join(errors) or None,
        exit_code=1 if failed else REFUSED if refused else 0,
    )


def _run(record: JobRecord, runner: Runner, monitor: Monitor, made: Sequence[Plan]) -> JobResult:
    store = runner.cache.store
    submission = load_submission(store, record.job)
    held: dict[Blob, bytes] = {}
    monitor.tally.unbegun = len(submission.requests)

    def build_model(index: int) -> Work[JobResult]:
        monitor.tally.unbegun -= 1
        plan = (
            made[index] if made else make_plan(load_inputs(store, submission.requests[index]).sharing(held))
        )
        return build(plan, runner, monitor)

    def build_entry(index: int, name: str) -> Work[NightlyEntry]:
        monitor.note(f"Building {name}")
        try:
            entry = _nightly_entry(name, (yield from build_model(index)))
        except Exception as error:  # Whatever stops one model, the others go on.
            entry = NightlyEntry(name=name, status="failed", error=_explain(error))
        if entry.error:
            monitor.note(f"{name} failed: {entry.error}" if entry.status == "failed" else entry.error)
        return entry

    if record.kind != "nightly":
        return runner.run(build_model(0))
    works = (build_entry(index, request.name) for index, request in enumerate(submission.requests))
    return _conclude_nightly(store, monitor.job, [*submission.refused, *runner.run_all(works)])


def stopped(job: str, cause: BaseException) -> JobResult:
    if isinstance(cause, Exception):
        code = cause.exit_code if isinstance(cause, QuantfleetError) else 1
        return JobResult(job=job, status="failed", error=_explain(cause), exit_code=code)
    message = "The job was cancelled. Finished tasks are kept, so the same command goes on from there."
    code = 1 if isinstance(cause, Cancelled) else INTERRUPTED
    return JobResult(job=job, status="cancelled", error=message, exit_code=code)


def execute(
    store: Store,
    record: JobRecord,
    display: Display,
    *,
    plans: Sequence[Plan] = (),
    join_cluster: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> JobResult:
    """Every end, a bug's too, is recorded and returned. `plans` spares a submitter from planning twice."""
    monitor = Monitor(store, record, display)
    runner = Runner(Cache(store), monitor, inline=record.address == INLINE)
    try:
        with monitor, join_cluster(), runner:
            monitor.check_cancelled()
            result = _run(record, runner, monitor, plans)
    except BaseException as cause:
        result = stopped(record.job, cause)
    for key in sorted(runner.cache.damaged & runner.cache.results.keys())[:_REPAIRS_NAMED]:
        store.note_repair(result_key(key))
    return monitor.end(result.with_warnings(store.repairs))
