"""The whole graph of a job, stage by stage."""

from dataclasses import dataclass, replace

from cluster.cache import Cache
from cluster.graph import Task
from cluster.memory import without_collecting
from cluster.outputs import Output, Ref
from jobs.graphs.draft import Draft
from jobs.graphs.exports import Exported, add_export, add_imatrix_files
from jobs.graphs.ingest import add_candidate, add_source
from jobs.graphs.passes import Statistics, add_evaluations, add_statistics
from jobs.graphs.runtimes import Evidence, add_runtime, add_structure_checks
from jobs.graphs.targets import add_measured_mixes
from jobs.graphs.tokens import Tokens, add_tokens
from jobs.graphs.units import QuantizeTasks
from jobs.planner.corpus import Corpus
from jobs.planner.plan import Plan, make_plan
from jobs.planner.variants import PlannedVariant
from workers.sources.tying import HeadDiffers
from workers.stages.ingest import IngestedFile


@dataclass(frozen=True)
class JobGraph:
    """What each stage left in a draft. Tables are by variant, or by corpus."""

    draft: Draft
    source_files: list[IngestedFile]
    candidate_files: list[IngestedFile]
    calibration: dict[Corpus, Tokens]
    evaluation: Tokens | None
    statistics: dict[Corpus, Statistics]
    exports: dict[str, Exported]
    structure: dict[str, list[Ref]]
    quality: dict[str, Ref]
    evidence: dict[str, Evidence | None]
    files: list[Ref]  # What is published.
    targets: list[Ref]  # Those, and all that the manifest is written from.

    @property
    def variants(self) -> list[PlannedVariant]:
        """The plan's, with the mix for each target size once that is measured."""
        return [export.variant for export in self.exports.values()]

    def to_run(self) -> dict[Task, list[Output]]:
        """At most these, if the draft is still an estimate."""
        draft = self.draft
        return draft.graph.missing([*draft.waiting, *draft.later, *self.targets], draft.cache)


@without_collecting()
def draft_job(plan: Plan, cache: Cache, device: str) -> JobGraph:
    """The draft's plan is another, if the source's tensors have shown that this one was wrong."""
    draft = Draft(plan, cache, device)
    try:
        source_files = add_source(draft)
    except HeadDiffers:
        request = plan.inputs.request
        request = request.model_copy(
            update={"source": request.source.model_copy(update={"has_own_head": True})}
        )
        return draft_job(make_plan(replace(plan.inputs, request=request)), cache, device)
    candidate_files, subjects = add_candidate(draft)

    calibration = {corpus: add_tokens(draft, corpus) for corpus in plan.calibrations}
    evaluation = add_tokens(draft, plan.evaluation) if plan.evaluation else None
    statistics = {corpus: add_statistics(draft, tokens) for corpus, tokens in calibration.items()}

    tasks = QuantizeTasks(draft, statistics)
    variants = add_measured_mixes(tasks, calibration)
    exports = {variant.name: add_export(tasks, variant) for variant in variants}
    files = [ref for export in exports.values() for ref in export.refs] + add_imatrix_files(tasks)

    structure = {name: add_structure_checks(draft, export) for name, export in exports.items()}
    subjects |= {
        name: each.weights for name, each in exports.items() if "evaluation" not in each.variant.gates.skip
    }
    quality = add_evaluations(draft, evaluation, subjects) if evaluation else {}
    targets = [*files, *(ref for refs in structure.values() for ref in refs), *quality.values()]
    if plan.model.experts > 1:  # For the manifest's coverage.
        targets += [ref for each in statistics.values() for ref in each.merged]

    draft.next_phase()
    evidence = {name: add_runtime(tasks, export) for name, export in exports.items()}
    if draft.is_exact and draft.waiting:
        draft.waiting += targets  # They need not wait for the runtimes.
    targets += [each.opinions for each in evidence.values() if each and each.opinions]

    tokens = calibration, evaluation, statistics
    return JobGraph(
        draft, source_files, candidate_files, *tokens, exports, structure, quality, evidence, files, targets
    )
