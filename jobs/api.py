"""The Python API. The command line is a thin layer over it."""

import os
from collections.abc import Sequence
from pathlib import PurePosixPath

from cluster.cache import Cache
from cluster.embedded import choose_device
from cluster.errors import InputError
from cluster.store.marker import connect_store, store_uri
from jobs.graphs.job import draft_job
from jobs.planner.plan import Plan, make_plan
from jobs.planner.request import Kind, pin
from jobs.recipes.nightly import load_nightly
from jobs.recipes.recipe import Recipe
from jobs.running.launch import launch, reach
from jobs.running.preview import describe_draft, describe_repack
from jobs.running.results import DryRun, JobResult, NightlyEntry
from jobs.running.submission import load_inputs, load_submission
from jobs.tracking.monitor import Display, Silent
from jobs.tracking.records import find_record

StoreLocation = str | os.PathLike[str] | None


def _plan(recipe: Recipe, kind: Kind, gguf: str | None) -> Plan:
    if (kind == "eval") != (gguf is not None):
        raise InputError("An eval job needs a GGUF file to judge, and no other kind takes one.")
    return make_plan(pin(recipe, kind, gguf))


def dry_run(
    recipe: Recipe, *, kind: Kind = "quantize", gguf: str | None = None, store: StoreLocation = None
) -> DryRun:
    """Plan a job from headers alone. It downloads no weights, starts no Ray, and writes nothing."""
    cache = Cache(connect_store(store_uri(store), create=False, for_jobs=True))
    plan = _plan(recipe, kind, gguf)
    return (
        describe_repack(plan, plan.repack)
        if plan.repack
        else describe_draft(draft_job(plan, cache, choose_device()))
    )


def submit(
    recipe: Recipe,
    *,
    kind: Kind = "quantize",
    gguf: str | None = None,
    store: StoreLocation = None,
    address: str | None = None,
    detach: bool = False,
    display: Display | None = None,
) -> JobResult:
    """Run a job and wait for it, unless `detach`.

    Raises InputError for what planning refuses, and JobFailed for a job that began and did not succeed.
    """
    destination = reach(store, address)
    plan = _plan(recipe, kind, gguf)
    return launch(
        kind, plan.inputs.request.name, [plan], destination, detach=detach, display=display or Silent()
    )


def _plan_each(recipes: Sequence[Recipe], display: Display) -> tuple[list[Plan], list[NightlyEntry]]:
    plans, refused = [], []
    for recipe in recipes:
        try:
            plans.append(_plan(recipe, "quantize", None))
        except InputError as error:
            display.note(f"{recipe.name} failed: {error}")
            refused.append(NightlyEntry(name=str(recipe.name), status="failed", error=str(error)))
    return plans, refused


def submit_nightly(
    path: str | os.PathLike[str],
    *,
    store: StoreLocation = None,
    address: str | None = None,
    detach: bool = False,
    display: Display | None = None,
) -> JobResult:
    """Build every model of a nightly file. If any fails or is refused, JobFailed is raised after the rest."""
    display, recipes = display or Silent(), load_nightly(os.fspath(path))
    destination = reach(store, address)
    plans, refused = _plan_each(recipes, display)
    name = PurePosixPath(path).stem
    return launch("nightly", name, plans, destination, detach=detach, display=display, refused=refused)


def retry(
    job: str,
    *,
    store: StoreLocation = None,
    address: str | None = None,
    detach: bool = False,
    display: Display | None = None,
) -> JobResult:
    """Run a job's pinned inputs again as a new job, by default where it ran before."""
    opened = connect_store(store_uri(store), create=False)
    record = find_record(opened, job)
    if record.is_active:
        raise InputError(f"Job {record.job} is still {record.status}. Wait for it, or cancel it first.")
    submission = load_submission(opened, record.job)
    destination = reach(opened.uri, address or os.environ.get("QUANTFLEET_ADDRESS") or record.address)
    plans = [make_plan(load_inputs(opened, request)) for request in submission.requests]
    return launch(
        record.kind,
        record.name,
        plans,
        destination,
        detach=detach,
        display=display or Silent(),
        refused=submission.refused,
        retry_of=record.job,
    )
