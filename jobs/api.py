"""The Python API. The command line is a thin layer over it."""

import os
from pathlib import PurePosixPath

from cluster.blobs import Blob
from cluster.cache import Cache
from cluster.errors import InputError
from cluster.pool import INLINE
from cluster.store.marker import StoreLocation, connect_store
from jobs.planner.plan import Plan, make_plan
from jobs.planner.request import Kind, pin
from jobs.recipes.nightly import load_nightly
from jobs.recipes.recipe import Recipe
from jobs.running.launch import Launcher
from jobs.running.preview import preview
from jobs.running.results import DryRun, JobResult, NightlyEntry
from jobs.running.submission import load_inputs, load_submission
from jobs.tracking.monitor import Display
from jobs.tracking.records import find_record


def _plan(recipe: Recipe, kind: Kind, gguf: str | None) -> Plan:
    if (kind == "eval") != (gguf is not None):
        raise InputError("An eval job needs a GGUF file to judge, and no other kind takes one.")
    return make_plan(pin(recipe, kind, gguf))


def dry_run(
    recipe: Recipe,
    *,
    kind: Kind = "quantize",
    gguf: str | None = None,
    store: StoreLocation = None,
    address: str | None = None,
) -> DryRun:
    """Plan a job from headers alone. It downloads no weights, starts no Ray, and writes nothing."""
    cache = Cache(connect_store(store, for_jobs=True))
    return preview(_plan(recipe, kind, gguf), cache, address or os.environ.get("QUANTFLEET_ADDRESS"))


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
    if kind == "repack" and not address and os.path.exists(os.path.expanduser(recipe.model)):
        address = INLINE  # Whatever cluster the environment names, only this machine can see the source.
    launcher = Launcher(store, address, detach, display)
    plan = _plan(recipe, kind, gguf)
    return launcher.launch(kind, plan.inputs.request.name, [plan])


def submit_nightly(
    path: str | os.PathLike[str],
    *,
    store: StoreLocation = None,
    address: str | None = None,
    detach: bool = False,
    display: Display | None = None,
) -> JobResult:
    """Build every model of a nightly file. If any fails or is refused, JobFailed is raised after the rest."""
    recipes = load_nightly(os.fspath(path))
    launcher = Launcher(store, address, detach, display)
    plans, refused, held = [], [], dict[Blob, bytes]()
    for recipe in recipes:
        try:
            plans.append(make_plan(pin(recipe).sharing(held)))
        except InputError as error:
            launcher.display.note(f"{recipe.name} failed: {error}")
            refused.append(NightlyEntry(name=str(recipe.name), status="failed", error=str(error)))
    return launcher.launch("nightly", PurePosixPath(path).stem, plans, refused)


def retry(
    job: str,
    *,
    store: StoreLocation = None,
    address: str | None = None,
    detach: bool = False,
    display: Display | None = None,
) -> JobResult:
    """Run a job's pinned inputs again as a new job, by default where it ran before."""
    opened = connect_store(store)
    record = find_record(opened, job)
    if record.is_active:
        raise InputError(f"Job {record.job} is still {record.status}. Wait for it, or cancel it first.")
    submission = load_submission(opened, record.job)
    if record.kind == "repack":
        address = address or record.address or INLINE
    address = address or os.environ.get("QUANTFLEET_ADDRESS") or record.address
    launcher = Launcher(opened.uri, address, detach, display)
    held: dict[Blob, bytes] = {}
    plans = [make_plan(load_inputs(opened, request).sharing(held)) for request in submission.requests]
    return launcher.launch(record.kind, record.name, plans, submission.refused, retry_of=record.job)
