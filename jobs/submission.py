"""A job's pinned inputs in the store: all that a driver anywhere, or a retry, needs to run it."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

from cluster.blobs import Blob, Blobs
from cluster.cache import Cache, make_outputs
from cluster.documents import Document, instances_in
from cluster.errors import DamagedBlob, InputError
from cluster.outputs import Context
from cluster.sizes import format_size
from cluster.store import Store
from jobs.graphs.job import JobDraft
from jobs.planner.plan import Plan
from jobs.planner.request import Inputs, Request
from jobs.results import NightlyEntry
from jobs.tracking.records import Lease, job_key
from workers.sources.files import is_local
from workers.stages.ingest import Ingest


class Submission(Document):
    requests: list[Request]
    refused: list[NightlyEntry]  # Models of a nightly that failed at planning.


def our_version() -> str:
    return version("quantfleet")


def _local_ingests(plans: Sequence[Plan], cache: Cache) -> dict[str, Ingest]:
    outputs = (node.output for plan in plans for node in JobDraft(plan, cache, "cpu").graph.nodes.values())
    return {out.key: out for out in outputs if isinstance(out, Ingest) and is_local(out.file.location)}


def store_submission(
    store: Store,
    job: str,
    plans: Sequence[Plan],
    refused: list[NightlyEntry],
    upload_weights: bool,
    note: Callable[[str], None],
) -> None:
    """Blobs go up by hash, so what the store already has is not sent again."""
    cache = Cache(store)
    contents = {blob: data for plan in plans for blob, data in plan.inputs.contents.items()}
    ingests = _local_ingests(plans, cache) if upload_weights else {}
    lease = Lease(results=sorted(ingests), blobs=sorted(blob.sha256 for blob in contents), folders=[])
    store.save(job_key(job, "lease.json"), lease, durable=False)
    store.each(cache.blobs.put, [contents[blob] for blob in cache.absent(contents)])
    stored = cache.find_whole(ingests)
    if missing := [output for key, output in ingests.items() if key not in stored]:
        note(
            f"Uploading {format_size(sum(output.file.size for output in missing))} of weights to {store.uri}"
        )
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda output: make_outputs([output], Context(cache.blobs, {})), missing))
    submission = Submission(requests=[plan.inputs.request for plan in plans], refused=refused)
    store.save(job_key(job, "submission.json"), submission)


def load_submission(store: Store, job: str) -> Submission:
    submission = store.load(job_key(job, "submission.json"), Submission)
    if submission is None:
        raise InputError(f"The inputs of job {job} are not in {store.uri}. Submit it again.")
    return submission


def load_inputs(store: Store, request: Request) -> Inputs:
    blobs = Blobs(store, node_cache=False)
    try:
        return Inputs(request, {blob: blobs.get(blob) for blob in set(instances_in(request, Blob))})
    except DamagedBlob:
        raise InputError(
            f"An input of {request.name} is no longer whole in the store. Submit it again."
        ) from None
