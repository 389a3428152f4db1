"""Says what a job would make and run, without weights, Ray, or a write to the store."""

from collections import Counter

from cluster.cache import Cache
from cluster.embedded import choose_device
from jobs.graphs.job import JobGraph, draft_job
from jobs.planner.corpus import Corpus
from jobs.planner.plan import Plan
from jobs.planner.repack import Repack
from jobs.planner.variants import PlannedVariant
from jobs.releases.records import tensor_records
from jobs.running.repack import VARIANT, repacked_tensors
from jobs.running.results import DryRun, PlannedVariantSummary, StageCounts, TaskCounts


def _describe(corpus: Corpus) -> str:
    origin = corpus.file_names or "text that the model writes"
    return f"{corpus.purpose}: {corpus.count} windows of {corpus.width} tokens from {origin}"


def _planned(built: JobGraph, variant: PlannedVariant) -> PlannedVariantSummary:
    return PlannedVariantSummary(
        name=variant.name,
        method=variant.method.name,
        size=variant.size,
        bits_per_weight=variant.bits_per_weight,
        files={file.name: file.size for file in variant.files},
        tensors=tensor_records(built.draft.model, variant, {}),
    )


def _repacked(plan: Plan, repack: Repack) -> PlannedVariantSummary:
    size, files = repack.size, {file.name: file.size for _, file in repack.files}
    bits, tensors = 8 * size / max(plan.model.parameters, 1), repacked_tensors(repack)
    return PlannedVariantSummary(
        name=VARIANT, method="copied", size=size, bits_per_weight=bits, files=files, tensors=tensors
    )


def preview(plan: Plan, cache: Cache) -> DryRun:
    stages: dict[str, StageCounts] = {}
    if plan.repack:  # It reads no text and has no tasks.
        variants, data, cache_is_known = [_repacked(plan, plan.repack)], [], True
    else:
        built = draft_job(plan, cache, choose_device())
        variants = [_planned(built, variant) for variant in built.variants]
        data = [_describe(corpus) for corpus in [*plan.calibrations, plan.evaluation] if corpus]
        cache_is_known = not built.draft.waiting
        to_run = Counter(task.stage for task in built.tasks_to_run())
        for stage, total in Counter(task.stage for task in built.draft.graph.tasks()).items():
            stages[stage] = StageCounts(to_run=to_run[stage], cached=total - to_run[stage])
    return DryRun(
        tasks=TaskCounts(cached=sum(counts.cached for counts in stages.values())),
        name=plan.inputs.request.name,
        model=plan.model.source.id,
        revision=plan.model.source.revision,
        parameters=plan.model.parameters,
        data=data,
        variants=variants,
        dropped_tensors=plan.dropped_tensors,
        stages=stages,
        cache_is_known=cache_is_known,
        warnings=plan.warnings,
    )
