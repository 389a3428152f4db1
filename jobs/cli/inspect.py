"""`list`, `status`, `logs`, `cancel` and `retry`. They work from the records in the store."""

import json
import time
from functools import partial
from typing import Annotated, Any

import typer
from typer import Option

from cluster.errors import InputError
from cluster.store.marker import connect_store
from jobs import api
from jobs.cli import options
from jobs.cli.output import Explained, format_seconds, print_table, print_warnings, printable, say
from jobs.cli.progress import outlook
from jobs.cli.reports import print_result
from jobs.cli.submit import run_and_report
from jobs.running.results import JobResult
from jobs.tracking.follow import POLL_SECONDS
from jobs.tracking.records import JobRecord, ask_to_cancel, find_record, list_records, read_log, save_record

app = typer.Typer(rich_markup_mode=None)

_CANCEL_WAIT_SECONDS = 30


def _ending(record: JobRecord) -> str:
    return "ended with a refused release" if record.status == "refused" else record.status


def _as_json(record: JobRecord) -> dict[str, Any]:
    return record.model_dump(mode="json") | {
        "seconds": record.seconds,
        "tasks": record.tasks.model_dump(),
        "release": record.result.release if record.result else None,
    }


@app.command("list", cls=Explained)
def list_jobs(
    store: options.Store = None,
    limit: Annotated[int, Option(min=1, metavar="N", help="Show the newest N.")] = 20,
    as_json: options.Json = False,
) -> None:
    """List the jobs in a store, newest first."""
    opened = connect_store(store)
    records, unreadable = list_records(opened, limit)
    print_warnings(warnings := list(map(str, unreadable.values())))
    if as_json:
        print(json.dumps({"jobs": [_as_json(record) for record in records], "warnings": warnings}))
    elif not records:
        say(f"There are no jobs in {opened.uri}.")
    else:
        rows = (
            [r.job, r.kind, r.name, r.status, format_seconds(r.seconds), r.tasks.ran, r.tasks.cached]
            for r in records
        )
        print_table(["job", "kind", "name", "status", ">time", ">ran", ">cached"], rows)


@app.command(cls=Explained)
def status(job: options.Job, store: options.Store = None, as_json: options.Json = False) -> None:
    """Show a job's state, with time, cache hits and nodes for each stage."""
    record = find_record(connect_store(store), job)
    if as_json:
        print(json.dumps(_as_json(record)))
        return
    where = record.address or "embedded Ray"
    print(printable(f"Job {record.job}: {record.kind} {record.name} on {where}"))
    ahead = f". {outlook(record)}" if record.is_active and record.building else ""
    print(printable(f"Status: {record.status} after {format_seconds(record.seconds)}{ahead}"))
    rows = (
        [name, s.ran, s.planned - s.ran, s.cached, format_seconds(s.task_seconds), s.gpu_tasks, len(s.nodes)]
        for name, s in record.stages.items()
    )
    print_table(["stage", ">ran", ">waiting", ">cached", ">task time", ">on GPU", ">nodes"], rows)
    if record.result:
        print_result(record.result)
        if record.result.error:
            print(printable(record.result.error))
    elif record.status == "lost":
        print(f"No heartbeat since {record.heartbeat:%Y-%m-%d %H:%M:%S} UTC. Use `quantfleet retry`.")


@app.command(cls=Explained)
def logs(
    job: options.Job,
    follow: Annotated[bool, Option("--follow", "-f", help="Keep printing until the job ends.")] = False,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Print a job's log."""
    parts: list[str] = []
    opened = connect_store(store)
    while True:
        record = find_record(opened, job)  # Read first: the last lines are written before the last record.
        parts += (fresh := read_log(opened, record.job, len(parts)))
        if not as_json:
            print(printable("".join(fresh)), end="", flush=True)
        if not (follow and record.is_active):
            break
        time.sleep(2 * POLL_SECONDS)
    if as_json:
        print(json.dumps({"job": record.job, "status": record.status, "lines": "".join(parts).splitlines()}))
    elif record.status == "lost":
        say("The job is lost: its driver has stopped sending heartbeats.")


@app.command(cls=Explained)
def cancel(job: options.Job, store: options.Store = None, as_json: options.Json = False) -> None:
    """Stop a job. Its finished tasks stay in the cache."""
    opened = connect_store(store)
    record = find_record(opened, job)
    if record.status in ("succeeded", "refused", "failed"):
        raise InputError(f"Job {record.job} has already {_ending(record)}, so there is nothing to cancel.")
    ask_to_cancel(opened, record.job)
    deadline = time.monotonic() + _CANCEL_WAIT_SECONDS
    while (record := find_record(opened, record.job)).is_active and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    if record.status == "lost":
        record = record.ending(JobResult(job=record.job, status="cancelled", exit_code=1))
        save_record(opened, record)
    outcome = "has been asked to stop" if record.is_active else _ending(record)
    print(json.dumps(_as_json(record)) if as_json else f"Job {record.job} {outcome}.")


@app.command(cls=Explained)
def retry(
    job: options.Job,
    store: options.Store = None,
    address: options.Address = None,
    detach: options.Detach = False,
    as_json: options.Json = False,
) -> None:
    """Run a job again with the inputs it pinned, doing only the tasks that are missing."""
    run_and_report(partial(api.retry, job, address=address, detach=detach), store, as_json)
