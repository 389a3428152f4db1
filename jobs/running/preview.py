"""Says what a job would make and run, without weights, Ray, or a write to the store."""

from collections import Counter

from jobs.graphs.job import JobGraph
from jobs.planner.corpus import Corpus
from jobs.planner.plan import Plan
from jobs.planner.repack import Repack
from jobs.releases.tensor_records import tensor_records
from jobs.running.repack import VARIANT, repacked_tensors
from jobs.running.results import DryRun, PlannedVariantSummary, StageCounts, TaskCounts


def _describe(corpus: Corpus) -> str:
    origin = corpus.file_names or "text that the model writes"
    return f"{corpus.purpose}: {corpus.count} windows of {corpus.width} tokens from {origin}"


def describe_draft(built: JobGraph) -> DryRun:
    model, plan = built.draft.model, built.draft.plan
    to_run = Counter(task.stage for task in built.tasks_to_run())
    everything = Counter(task.stage for task in built.draft.graph.tasks())
    return DryRun(
        tasks=TaskCounts(cached=everything.total() - to_run.total()),
        name=built.draft.inputs.request.name,
        model=model.source.id,
        revision=model.source.revision,
        parameters=model.parameters,
        data=[_describe(corpus) for corpus in [*plan.calibrations, plan.evaluation] if corpus],
        variants=[
            PlannedVariantSummary(
                name=variant.name,
                method=variant.method.name,
                size=variant.size,
                bits_per_weight=variant.bits_per_weight,
                files={file.name: file.size for file in variant.files},
                tensors=tensor_records(model, variant, {}),
            )
            for variant in built.variants
        ],
        dropped_tensors=plan.dropped_tensors,
        stages={
            stage: StageCounts(to_run=to_run[stage], cached=n - to_run[stage])
            for stage, n in everything.items()
        },
        cache_is_known=not built.draft.waiting,
        warnings=plan.warnings,
    )


def describe_repack(plan: Plan, repack: Repack) -> DryRun:
    model, files = plan.model, {file.name: file.size for _, file in repack.files}
    size = repack.size
    bits, tensors = 8 * size / max(model.parameters, 1), repacked_tensors(repack)
    return DryRun(
        tasks=TaskCounts(),
        name=plan.inputs.request.name,
        model=model.source.id,
        revision=model.source.revision,
        parameters=model.parameters,
        data=[],
        variants=[
            PlannedVariantSummary(
                name=VARIANT, method="copied", size=size, bits_per_weight=bits, files=files, tensors=tensors
            )
        ],
        dropped_tensors=plan.dropped_tensors,
        stages={},
        cache_is_known=True,
        warnings=plan.warnings,
    )
