"""Drives one plan to its published result. The driver holds no weights."""

from contextlib import suppress
from functools import partial

from cluster.blobs import Blob
from cluster.documents import DamagedDocument
from cluster.embedded import choose_device
from cluster.graph import Task
from cluster.outputs import Output
from cluster.runner import Runner, Work
from jobs.estimates.estimate import estimate
from jobs.estimates.rates import START_SECONDS, Paces, measured_paces
from jobs.estimates.work import Costs
from jobs.graphs.job import JobGraph, draft_job
from jobs.graphs.tokens import keep_written_text
from jobs.planner.plan import Plan
from jobs.releases.describe import describe_release, describe_report, with_regressions
from jobs.releases.layout import check_layout, release_folder
from jobs.releases.manifest import MANIFEST_NAME, REPORT_NAME, DataRecord, File, Report
from jobs.releases.mending import latest_manifest, sound_manifest
from jobs.releases.outcome import job_result, text_summaries, variant_summary
from jobs.releases.publish import add_placements, files_to_place, publish, wait_for_deletion
from jobs.releases.records import windowed_id
from jobs.running.repack import run_repack
from jobs.running.results import JobResult
from jobs.tracking.monitor import Monitor
from jobs.tracking.tally import Outlook


def _look_ahead(built: JobGraph, runner: Runner, monitor: Monitor) -> None:
    """Learn now, not after hours, that a later stage cannot run here, and how long all will take."""
    if not (batches := built.to_run()):
        return
    runner.check_fits(batches)
    if monitor.device is None:
        monitor.device = built.draft.device
        monitor.tally.paces = measured_paces(runner.cache.store, monitor.device, monitor.address)
    assumed = estimate(built, batches, runner.pool.fleet, Paces(), is_serial=runner.inline)
    seconds = {name: stage.task_seconds for name, stage in assumed.stages.items()}
    at_once = max(sum(seconds.values()) / max(assumed.seconds - START_SECONDS, 1), 1)
    monitor.tally.expect(built.draft.graph.model, Outlook(seconds, at_once))


def _draft(plan: Plan, device: str, runner: Runner, monitor: Monitor) -> JobGraph:
    built = draft_job(plan, runner.cache, device)
    costs, is_local = Costs(built), runner.cache.store.is_local

    def price(task: Task, batch: list[Output]) -> float:
        work = costs.of(batch)
        fetched = None if is_local else sum(work.reads.values())
        return work.seconds(runner.pool.fleet.request(task.needs).cpus, fetched=fetched)

    monitor.tally.prices[built.draft.graph.model] = price
    return built


def _settle(plan: Plan, runner: Runner, monitor: Monitor) -> Work[JobGraph]:
    """Run what the keys of later tasks depend on, until a draft holds no estimates."""
    device = choose_device()
    _look_ahead(built := _draft(plan, device, runner, monitor), runner, monitor)
    while built.draft.waiting:
        yield from runner.make(built.draft.graph, built.draft.waiting)
        was_converting = built.draft.plan.awaits_conversion
        built = _draft(built.draft.plan, device, runner, monitor)
        if was_converting:
            _look_ahead(built, runner, monitor)
    return built


def _place(built: JobGraph, files: list[File], folder: str, runner: Runner, monitor: Monitor) -> Work[None]:
    draft, exported = built.draft, (ref for export in built.exports.values() for ref in export.refs)
    makers = {draft.read(ref, Blob).sha256: ref for ref in exported}
    for ref in built.files if not makers else ():  # An imatrix's two forms.
        draft.graph.credit(ref, runner.cache.results[ref.key].blobs)
    monitor.extend_lease(folders={folder})
    wait_for_deletion(runner.cache.store, folder, monitor.tick)
    store = runner.cache.store
    was_published = any(store.stat(f"{folder}/{name}") for name in (MANIFEST_NAME, REPORT_NAME))
    absent = files_to_place(store, folder, files)
    yield from runner.make(draft.graph, add_placements(draft.graph, folder, absent, makers))
    for file in absent if was_published else ():
        store.note_repair(f"{folder}/{file.path}")
    monitor.check_cancelled()


def _is_cut_otherwise(stored: DataRecord | None, ours: DataRecord | None) -> bool:
    """Ids were first made without `window_tokens`, and keep that form unless other windows have taken it."""
    return bool(stored and ours and stored.window_tokens != ours.window_tokens)


def _publish_release(built: JobGraph, runner: Runner, monitor: Monitor) -> Work[JobResult]:
    store, manifest = runner.cache.store, describe_release(built, monitor.job)
    check_layout(manifest)
    stored = sound_manifest(store, release_folder(manifest.name, manifest.id))
    if stored and _is_cut_otherwise(stored.evaluation, manifest.evaluation):
        manifest = manifest.model_copy(update={"id": windowed_id(manifest.id, manifest.evaluation)})
    yield from _place(built, manifest.all_files, release_folder(manifest.name, manifest.id), runner, monitor)
    manifest, refusals = with_regressions(built, manifest, latest_manifest(store, manifest.name, manifest.id))
    publication = publish(store, manifest, built.draft.inputs.request.pinned_at, refusals)
    return job_result(store, monitor.job, publication)


def _publish_report(built: JobGraph, runner: Runner, monitor: Monitor) -> Work[JobResult]:
    store, candidate = runner.cache.store, built.draft.inputs.request.candidate
    report = describe_report(built, monitor.job)
    parent = f"{'evaluations' if candidate else 'imatrices'}/{report.name}"
    with suppress(DamagedDocument):
        stored = store.load(f"{parent}/{report.id}/{REPORT_NAME}", Report)
        if stored and _is_cut_otherwise(stored.data, report.data):
            report = report.model_copy(update={"id": windowed_id(report.id, report.data)})
    folder, own_files, variants = f"{parent}/{report.id}", report.files, []
    if report.quality:
        size = sum(entry.size for file in candidate for entry in file.tensors)
        bits = 8 * size / built.draft.model.parameters
        records = [report.data, *report.further_evaluations]
        texts = text_summaries(records, [report.quality, *report.further_qualities])
        own_files, variants = [], [variant_summary(candidate[0].name, report.files, bits, texts, "")]
    yield from _place(built, own_files, folder, runner, monitor)
    store.create(f"{folder}/{REPORT_NAME}", report)
    files = [store.locate(f"{folder}/{name}") for name in [*(file.path for file in own_files), REPORT_NAME]]
    uri = store.locate(folder)
    return JobResult(job=monitor.job, status="succeeded", release=uri, variants=variants, files=files)


def _after(warnings: list[str], result: JobResult) -> JobResult:
    return result.model_copy(update={"warnings": warnings + result.warnings})


def _run_graph(plan: Plan, runner: Runner, monitor: Monitor) -> Work[JobResult]:
    built = yield from _settle(plan, runner, monitor)
    for tokens in built.evaluations:
        keep_written_text(built.draft, tokens)
    graph = built.draft.graph
    yield from runner.make(graph, built.targets, partial(monitor.tally.know, graph.model, graph.tasks()))
    finish = _publish_release if plan.inputs.request.kind == "quantize" else _publish_report
    return _after(built.draft.plan.warnings, (yield from finish(built, runner, monitor)))


def build(plan: Plan, runner: Runner, monitor: Monitor) -> Work[JobResult]:
    if plan.repack:
        return _after(plan.warnings, run_repack(plan, plan.repack, runner.cache.store, monitor))
    try:
        return (yield from _run_graph(plan, runner, monitor))
    finally:
        monitor.tally.end(plan.inputs.request.name)
