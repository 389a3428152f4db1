"""A job's pinned inputs in the store: all that a driver anywhere, or a retry, needs to run it."""

from collections.abc import Sequence
from importlib.metadata import version

from cluster.blobs import Blob, Blobs, blob_key
from cluster.cache import Cache, make_outputs
from cluster.documents import Document, instances_in
from cluster.errors import DamagedBlob, InputError
from cluster.outputs import Context
from cluster.sizes import format_size
from cluster.store import Store
from jobs.graphs.job import draft_job
from jobs.planner.plan import Plan
from jobs.planner.request import Inputs, Request
from jobs.running.results import NightlyEntry
from jobs.tracking.monitor import Monitor
from jobs.tracking.records import job_key
from workers.sources.files import is_local
from workers.stages.ingest import FromOutside


class Submission(Document):
    requests: list[Request]
    refused: list[NightlyEntry]  # Models of a nightly that failed at planning.


def our_version() -> str:
    return version("quantfleet")


def _upload_weights(plan: Plan, cache: Cache, monitor: Monitor) -> None:
    """Run here the ingest tasks of files that only this machine can see."""
    if plan.repack:
        if is_local(plan.model.source.weights[0].location):
            raise InputError(
                "A repack is one copy, so a local source gains nothing from a cluster. Drop --address."
            )
        return
    graph = draft_job(plan, cache, "cpu").draft.graph
    outputs = (node.output for node in graph.nodes.values())
    local = {out.key: out for out in outputs if isinstance(out, FromOutside) and is_local(out.file.location)}
    monitor.extend_lease(results=set(local))
    stored = cache.find_whole(local)
    for output in (output for key, output in local.items() if key not in stored):
        monitor.check_cancelled()
        monitor.note(f"Uploading {output.file.name} ({format_size(output.file.size)}) to {cache.store.uri}")
        make_outputs([output], Context(cache.blobs, {}))


def store_submission(
    store: Store,
    plans: Sequence[Plan],
    refused: Sequence[NightlyEntry] | None,
    monitor: Monitor,
    *,
    upload_weights: bool,
) -> None:
    """Blobs go up by hash, so what the store has is not sent again. `refused` is None outside a nightly."""
    cache, requests, failed = Cache(store), [], list(refused or ())
    contents = {blob: data for plan in plans for blob, data in plan.inputs.contents.items()}
    monitor.extend_lease(blobs={blob.sha256 for blob in contents})
    store.each(cache.blobs.put, [contents[blob] for blob in cache.absent(contents)])
    for plan in plans:
        try:
            if upload_weights:
                _upload_weights(plan, cache, monitor)
            requests.append(plan.inputs.request)
        except InputError as error:
            if refused is None:
                raise
            failed.append(NightlyEntry(name=plan.inputs.request.name, status="failed", error=str(error)))
    store.save(job_key(monitor.job, "submission.json"), Submission(requests=requests, refused=failed))


def load_submission(store: Store, job: str) -> Submission:
    submission = store.load(key := job_key(job, "submission.json"), Submission)
    if submission is None:
        raise InputError(f"{store.locate(key)}, with the inputs of that job, is missing. Submit it again.")
    return submission


def load_inputs(store: Store, request: Request) -> Inputs:
    blobs = Blobs(store, node_cache=False)
    try:
        return Inputs(request, {blob: blobs.get(blob) for blob in instances_in(request, Blob)})
    except DamagedBlob as error:
        raise InputError(
            f"{store.locate(blob_key(error.sha256))}, an input of {request.name}, is damaged or lost. "
            "Submit it again."
        ) from None
