"""The whole graph of a job, stage by stage."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from cluster.cache import Cache
from cluster.graph import Task
from cluster.memory import without_collecting
from cluster.outputs import Output, Ref
from jobs.graphs.conversion import add_converted, await_conversion
from jobs.graphs.draft import Draft, WeightsOf
from jobs.graphs.exports import Exported, add_export, add_imatrix_files
from jobs.graphs.ingest import add_candidate, add_source
from jobs.graphs.llama_cpp import InLlamaCpp
from jobs.graphs.passes import Statistics, add_evaluations, add_statistics
from jobs.graphs.runtimes import Evidence, add_runtime, add_structure_checks
from jobs.graphs.targets import add_measured_mixes
from jobs.graphs.tokens import Tokens, add_tokens
from jobs.graphs.units import QuantizeTasks
from jobs.planner.corpus import Corpus
from jobs.planner.plan import Plan, make_plan, plan_converted
from jobs.planner.variants import PlannedVariant
from workers.sources.tying import HeadDiffers
from workers.stages.convert import Converted
from workers.tensors import TensorFile


@dataclass(frozen=True)
class JobGraph:
    """What each stage left in a draft. Tables are by variant, or by corpus."""

    draft: Draft
    source_files: Sequence[TensorFile]
    candidate_files: Sequence[TensorFile]
    calibration: dict[Corpus, Tokens]
    evaluations: list[Tokens]
    statistics: dict[Corpus, Statistics]
    exports: dict[str, Exported]
    structure: dict[str, list[Ref]]
    qualities: list[dict[str, Ref]]  # In the order of `evaluations`.
    evidence: dict[str, Evidence | None]
    files: list[Ref]  # What is published.
    targets: list[Ref]  # Those, and all that the manifest is written from.
    converted: Converted | None = None

    @property
    def variants(self) -> list[PlannedVariant]:
        """The plan's, with the mix for each target size once that is measured."""
        return [export.variant for export in self.exports.values()]

    def to_run(self) -> dict[Task, list[Output]]:
        """At most these, if the draft is still an estimate."""
        draft = self.draft
        return draft.graph.missing([*draft.waiting, *draft.later, *self.targets], draft.cache)


class _InTransformers:
    """The stages that run the model, where we can. InLlamaCpp has the same."""

    def __init__(self, draft: Draft) -> None:
        self._draft, self._candidate = draft, dict[str, WeightsOf]()
        self.add_tokens, self.add_statistics = partial(add_tokens, draft), partial(add_statistics, draft)
        self.add_imatrix_files = add_imatrix_files

    def add_candidate(self) -> Sequence[TensorFile]:
        files, self._candidate = add_candidate(self._draft)
        return files

    def add_evaluations(self, tokens: Tokens, exports: dict[str, Exported]) -> dict[str, Ref]:
        subjects = self._candidate | {name: each.weights for name, each in exports.items()}
        return add_evaluations(self._draft, tokens, subjects)


@without_collecting()
def draft_job(plan: Plan, cache: Cache, device: str) -> JobGraph:
    """The draft's plan is another, once a conversion is made, or if tensors have shown this one wrong."""
    draft = Draft(plan, cache, device)
    if plan.conversion and plan.awaits_conversion:
        if found := await_conversion(draft, plan.conversion):
            return draft_job(plan_converted(plan, *found), cache, device)
        return JobGraph(draft, [], [], {}, [], {}, {}, {}, [], {}, [], [])
    converted, originals = add_converted(draft, plan.conversion) if plan.conversion else (None, [])
    try:
        ingested = add_source(draft, converted)
    except HeadDiffers:
        request = plan.inputs.request
        request = request.model_copy(
            update={"source": request.source.model_copy(update={"has_own_head": True})}
        )
        return draft_job(make_plan(replace(plan.inputs, request=request)), cache, device)
    runs = InLlamaCpp(draft, plan.llama_cpp, ingested) if plan.llama_cpp else _InTransformers(draft)
    candidate_files = runs.add_candidate()

    calibration = {corpus: runs.add_tokens(corpus) for corpus in plan.calibrations}
    evaluations = [runs.add_tokens(corpus) for corpus in plan.evaluations]
    statistics = {corpus: runs.add_statistics(tokens) for corpus, tokens in calibration.items()}

    tasks = QuantizeTasks(draft, statistics)
    variants = add_measured_mixes(tasks, calibration)
    exports = {variant.name: add_export(tasks, variant) for variant in variants}
    files = [ref for export in exports.values() for ref in export.refs]
    files += runs.add_imatrix_files(tasks) if plan.inputs.request.kind == "imatrix" else []

    structure = {name: add_structure_checks(draft, export) for name, export in exports.items()}
    judged = {name: each for name, each in exports.items() if "evaluation" not in each.variant.gates.skip}
    qualities = [runs.add_evaluations(tokens, judged) for tokens in evaluations]
    targets = [*files, *(ref for refs in structure.values() for ref in refs)]
    targets += [ref for on_a_text in qualities for ref in on_a_text.values()]
    if plan.model.experts > 1:  # For the manifest's coverage.
        targets += [ref for each in statistics.values() for ref in each.merged]

    draft.next_phase()
    evidence = {name: add_runtime(tasks, export) for name, export in exports.items()}
    if draft.is_exact and draft.waiting:
        draft.waiting += targets  # They need not wait for the runtimes.
    targets += [each.opinions for each in evidence.values() if each and each.opinions]

    read = originals or ingested, candidate_files, calibration, evaluations, statistics
    return JobGraph(draft, *read, exports, structure, qualities, evidence, files, targets, converted)
