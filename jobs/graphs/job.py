"""The whole graph of a job."""

from cluster.cache import Cache
from cluster.graph import Task
from cluster.outputs import Ref
from jobs.graphs import needs
from jobs.graphs.draft import Draft
from jobs.graphs.encodings import Encoders
from jobs.graphs.exports import Export, add_export
from jobs.graphs.passes import WeightsOf, add_evaluation, add_reference, add_statistics
from jobs.graphs.runtimes import add_runtime
from jobs.graphs.targets import Fitting
from jobs.graphs.tokens import add_tokens
from jobs.planner.corpus import Corpus
from jobs.planner.plan import Plan
from jobs.planner.variants import PlannedVariant
from workers.architectures.stacks import unstack_gguf
from workers.stages.export_imatrix import ExportImatrix
from workers.stages.structure import CheckStructure
from workers.weights import GgufWeights


class JobDraft(Draft):
    def __init__(self, plan: Plan, cache: Cache, device: str) -> None:
        super().__init__(plan.inputs, plan.model, cache, device)
        self.plan, request = plan, plan.inputs.request
        self.candidate_files = [self.ingest(file, unstack_gguf(file.tensors)) for file in request.candidate]
        self.calibration = {corpus: add_tokens(self, corpus) for corpus in plan.calibrations}
        self.evaluation = add_tokens(self, plan.evaluation) if plan.evaluation else None
        self.statistics = {
            corpus: add_statistics(self, tokens) for corpus, tokens in self.calibration.items()
        }
        encoders = Encoders(self, self.statistics, any("gptq" in variant.method for variant in plan.variants))
        self.exports = {variant.name: add_export(encoders, variant) for variant in self._fitted(encoders)}
        self.structure = {name: self._add_structure(export) for name, export in self.exports.items()}
        self.quality = self._add_evaluations()
        self.imatrix_files = (
            self._add_imatrix_files(plan.calibrations[0]) if request.kind == "imatrix" else None
        )
        # What is published, and then what the manifest is written from.
        self.files = [
            *(
                ref
                for each in self.exports.values()
                for ref in (each.files | each.side_files).values()
                if isinstance(ref, Ref)
            ),
            *filter(None, [self.imatrix_files]),
        ]
        self.targets = [
            *self.files,
            *(ref for refs in self.structure.values() for ref in refs),
            *self.quality.values(),
        ]
        if self.model.experts > 1:
            self.targets += [ref for statistics in self.statistics.values() for ref in statistics.merged]
        self.next_phase()
        self.evidence = {name: add_runtime(encoders, export) for name, export in self.exports.items()}
        if self.is_exact and self.waiting:
            self.waiting += self.targets  # They need not wait for the runtimes.
        self.targets += [each.opinions for each in self.evidence.values() if each and each.opinions]

    @property
    def variants(self) -> list[PlannedVariant]:
        """The plan's, with the mix for each target size once that is measured."""
        return [export.variant for export in self.exports.values()]

    def tasks_to_run(self) -> list[Task]:
        """At most these, if the draft is still an estimate."""
        return list(self.graph.missing([*self.waiting, *self.later, *self.targets], self.cache))

    def _fitted(self, encoders: Encoders) -> list[PlannedVariant]:
        self.next_phase()
        fittings = {
            variant.name: Fitting(encoders, variant, variant.target, self.calibration[variant.statistics])
            for variant in self.plan.variants
            if variant.target and isinstance(variant.statistics, Corpus)
        }
        self.next_phase()
        return [fittings[v.name].choose() if v.name in fittings else v for v in self.plan.variants]

    def _add_structure(self, export: Export) -> list[Ref]:
        variant = export.variant
        required = needs.decoding(*(tensor.spec for tensor in variant.tensors))
        return [
            self.graph.add(
                CheckStructure(
                    file=export.files[file.name], is_gguf=variant.scheme is None, expected=file.table
                ),
                Task("verify", f"structure of {variant.name}/{file.name}", required),
            )
            for file in variant.files
            if "structure" not in variant.gates.skip
        ]

    def _add_evaluations(self) -> dict[str, Ref]:
        if not (tokens := self.evaluation):
            return {}
        subjects: dict[str, WeightsOf] = {
            name: export.weights
            for name, export in self.exports.items()
            if "evaluation" not in export.variant.gates.skip
        }
        if candidate := self.inputs.request.candidate:
            theirs = GgufWeights(files=tuple(self.ingests[file.location] for file in candidate))
            subjects[candidate[0].name] = lambda _: theirs
        reference = add_reference(self, tokens)
        return {
            name: add_evaluation(self, tokens, reference, name, weights) for name, weights in subjects.items()
        }

    def _add_imatrix_files(self, corpus: Corpus) -> Ref:
        datasets = tuple(file.name for file in corpus.files) or ("model-written",)
        output = ExportImatrix(ranges=tuple(self.statistics[corpus].merged), datasets=datasets)
        return self.graph.add(output, Task("export", "imatrix", needs.COPYING))
