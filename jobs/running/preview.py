"""Says what a job would make and run, without weights, Ray, or a write to the store."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from cluster.cache import Cache
from cluster.embedded import choose_device, memory_per_gpu
from cluster.errors import InputError, QuantfleetError
from cluster.fleet import Fleet
from cluster.memory import without_collecting
from cluster.pool import INLINE, is_inline, this_machine
from cluster.ray_jobs import RayJobs, normalize_address
from jobs.estimates.estimate import estimate
from jobs.estimates.rates import COPIED_BYTES, measured_paces
from jobs.graphs import needs
from jobs.graphs.job import JobGraph, draft_job
from jobs.planner.corpus import Corpus
from jobs.planner.plan import Plan
from jobs.planner.repack import Repack
from jobs.planner.variants import PlannedVariant
from jobs.releases.records import tensor_records
from jobs.running.repack import VARIANT, repacked_tensors
from jobs.running.results import STAGES, DryRun, Estimate, PlannedVariantSummary, StageCounts, TaskCounts

_LEAST_TOKENS_FOR_AN_EXPERT = 256
_ONLY_THE_CONVERSION = (
    "Only the conversion is planned and priced. Variants and text are planned from its result, "
    "and may be refused then. The conversion stays in the cache."
)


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
        hardware=variant.hardware,
    )


def _repacked(plan: Plan, repack: Repack) -> PlannedVariantSummary:
    size, files = repack.size, {file.name: file.size for _, file in repack.files}
    bits, tensors = 8 * size / max(plan.model.parameters, 1), repacked_tensors(repack)
    return PlannedVariantSummary(
        name=VARIANT, method="copied", size=size, bits_per_weight=bits, files=files, tensors=tensors
    )


def _fleet_at(address: str | None) -> tuple[Fleet, list[str]]:
    """With any warning. A dry run needs no cluster, so one that does not answer is no error."""
    if not address or address == INLINE:
        return this_machine(), []
    try:
        fleet = Fleet.of_cluster(RayJobs(address).nodes(), memory_per_gpu())
        if fleet.nodes or fleet.may_add:
            return fleet, []
        cause = "The cluster has no workers now, and QUANTFLEET_NODE_TYPES names none here."
    except QuantfleetError as error:
        cause = str(error)
    fleet = Fleet.of_cluster([], memory_per_gpu())
    if fleet.may_add:
        return fleet, []
    return replace(this_machine(), autoscales=True), [f"{cause} So the estimate is for this machine."]


def _starved_experts(plan: Plan) -> Iterator[str]:
    model = plan.model
    for corpus in plan.calibrations if model.experts > 1 else ():
        # A Hessian needs a token for each column. Mean squares settle much sooner.
        feeds_back = any(each.statistics == corpus and each.method.uses_hessians for each in plan.variants)
        widest = max(spec.shape[-1] for spec in model.tensors if spec.expert == 0)
        least = max(widest * feeds_back, _LEAST_TOKENS_FOR_AN_EXPERT)
        if (each := corpus.tokens * model.active_experts // model.experts) < least:
            yield (
                f"Each of {model.experts} experts will see about {each:,} calibration tokens, and needs "
                f"{least:,}. Pass --calibration-tokens {least * model.experts // model.active_experts}."
            )


@without_collecting()
def preview(plan: Plan, cache: Cache, address: str | None = None) -> DryRun:
    stages: dict[str, StageCounts] = {}
    if plan.repack:  # It reads no text and has no tasks.
        variants, data, cache_is_known, warnings = [_repacked(plan, plan.repack)], [], True, list[str]()
        size = plan.repack.size  # It is read, written, and both are read again to compare them.
        expected = Estimate(
            seconds=round(4 * size / COPIED_BYTES, 1), store_bytes=size, node_memory=needs.COPYING.memory
        )
    else:
        with suppress(InputError):  # The next line warns of it.
            address = INLINE if is_inline(address) else address and normalize_address(address)
        fleet, warnings = _fleet_at(address)
        built = draft_job(plan, cache, choose_device(any(node.gpus for node in fleet.nodes + fleet.may_add)))
        plan, variants = built.draft.plan, [_planned(built, variant) for variant in built.variants]
        data = [_describe(corpus) for corpus in [*plan.calibrations, *plan.evaluations]]
        cache_is_known, batches = not built.draft.waiting, built.to_run()
        to_run, totals = (
            Counter(task.stage for task in each) for each in (batches, built.draft.graph.tasks())
        )
        for stage in filter(totals.get, STAGES):
            stages[stage] = StageCounts(to_run=to_run[stage], cached=totals[stage] - to_run[stage])
        paces = measured_paces(cache.store, built.draft.device, address)
        expected = estimate(built, batches, fleet, paces, is_serial=address == INLINE)
        warnings += {task.stage: why for task in batches if (why := fleet.refusal(task))}.values()
        warnings += _starved_experts(plan)
        warnings += [_ONLY_THE_CONVERSION] * plan.awaits_conversion
    return DryRun(
        tasks=TaskCounts(cached=sum(counts.cached for counts in stages.values())),
        name=plan.inputs.request.name,
        model=plan.model.source.id,
        revision=plan.model.source.revision,
        parameters=plan.model.parameters,
        data=data,
        variants=variants,
        shared_files={plan.projector.file.name: plan.projector.file.size} if plan.projector else {},
        dropped_tensors=plan.dropped_tensors,
        stages=stages,
        cache_is_known=cache_is_known,
        estimate=expected,
        warnings=plan.warnings + warnings,
    )
