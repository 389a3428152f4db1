"""Drives one plan to its published result. The driver holds no weights."""

from cluster.embedded import choose_device
from cluster.runner import Runner
from jobs.graphs.job import JobDraft
from jobs.graphs.tokens import keep_written_text
from jobs.planner.plan import Plan
from jobs.releases.describe import describe_release
from jobs.releases.manifest import File, Manifest, Measurement
from jobs.releases.publish import (
    add_placements,
    latest_release,
    manifest_key,
    move_latest,
    release_folder,
    wait_for_deletion,
)
from jobs.releases.reports import REPORT_NAME, Report, describe_report
from jobs.results import JobResult, VariantSummary
from jobs.tracking.monitor import Monitor


def _settle(plan: Plan, runner: Runner) -> JobDraft:
    """Run what the keys of later tasks depend on, until a draft holds no estimates."""
    device = choose_device()
    draft = JobDraft(plan, runner.cache, device)
    if draft.waiting:
        # Learn now, not after hours, that a later stage cannot run here.
        runner.check_fits(draft.tasks_to_run())
    while draft.waiting:
        runner.run(draft.graph, draft.waiting)
        draft = JobDraft(plan, runner.cache, device)
    return draft


def _summary(
    name: str, files: list[File], bits: float, quality: Measurement | None, folder: str
) -> VariantSummary:
    return VariantSummary(
        name=name,
        size=sum(file.size for file in files),
        bits_per_weight=bits,
        kl_mean=quality.kl_mean if quality else None,
        kl_mean_error=quality.kl_mean_error if quality else None,
        top_token_agreement=quality.top_token_agreement if quality else None,
        files=[folder + file.path for file in files],
    )


def _place(draft: JobDraft, files: list[File], folder: str, runner: Runner, monitor: Monitor) -> None:
    for ref in (ref for refs in draft.exports.values() for ref in refs):
        draft.graph.credit(ref, runner.cache.results[ref.key].blobs)
    monitor.extend_lease(folders={folder})
    wait_for_deletion(runner.cache.store, folder, monitor.tick)
    runner.run(draft.graph, add_placements(draft.graph, runner.cache.store, folder, files))
    monitor.check_cancelled()


def _publish_release(draft: JobDraft, runner: Runner, monitor: Monitor) -> JobResult:
    store, job = runner.cache.store, monitor.job
    manifest = describe_release(draft, job)
    folder, key = release_folder(manifest.name, manifest.id), manifest_key(manifest.name, manifest.id)
    _place(
        draft,
        [*manifest.files, *(file for v in manifest.variants for file in v.files)],
        folder,
        runner,
        monitor,
    )
    existing, before = store.load(key, Manifest), latest_release(store, manifest.name)
    manifest = existing or store.create(key, manifest)
    changed = move_latest(store, manifest, job, draft.inputs.request.pinned_at)
    warnings = []
    if not changed and latest_release(store, manifest.name) != manifest.id:
        warnings.append("`latest` names another release, whose job read its inputs later than this one.")
    replaced = store.load(manifest_key(manifest.name, before), Manifest) if changed and before else None
    if replaced and (replaced.source.id, replaced.source.parameters) != (
        manifest.source.id,
        manifest.source.parameters,
    ):
        warnings.append(
            f"{manifest.name} was a release of another model, {replaced.source.id}. Consider --name."
        )
    uri = store.locate(folder)
    variants = [_summary(v.name, v.files, v.bits_per_weight, v.quality, f"{uri}/") for v in manifest.variants]
    return JobResult(
        job=job,
        status="succeeded",
        release=uri,
        changed=changed,
        is_new=not existing,
        variants=variants,
        warnings=warnings,
    )


def _publish_report(draft: JobDraft, runner: Runner, monitor: Monitor) -> JobResult:
    store, candidate = runner.cache.store, draft.inputs.request.candidate
    report = describe_report(draft, monitor.job)
    folder = f"{'evaluations' if candidate else 'imatrices'}/{report.name}/{report.id}"
    own_files, variants = report.files, []
    if candidate:
        bits = 8 * sum(entry.size for file in candidate for entry in file.tensors) / draft.model.parameters
        own_files, variants = [], [_summary(candidate[0].name, report.files, bits, report.quality, "")]
    _place(draft, own_files, folder, runner, monitor)
    if store.load(key := f"{folder}/{REPORT_NAME}", Report) is None:
        store.create(key, report)
    files = [store.locate(f"{folder}/{name}") for name in [*(file.path for file in own_files), REPORT_NAME]]
    return JobResult(
        job=monitor.job, status="succeeded", release=store.locate(folder), variants=variants, files=files
    )


def build(plan: Plan, runner: Runner, monitor: Monitor) -> JobResult:
    monitor.tally.begin_part()
    draft = _settle(plan, runner)
    keep_written_text(draft, draft.evaluation)
    monitor.tally.know(draft.graph.tasks())
    runner.run(draft.graph, draft.targets)
    publish = _publish_release if plan.inputs.request.kind == "quantize" else _publish_report
    result = publish(draft, runner, monitor)
    return result.model_copy(update={"warnings": plan.warnings + result.warnings})
