"""The whole graph of a job."""

from collections import defaultdict
from functools import cache as remember

from cluster.cache import Cache
from cluster.graph import Needs, Task
from cluster.outputs import Ref
from jobs.graphs import needs
from jobs.graphs.draft import Draft
from jobs.graphs.passes import add_evaluation, add_reference, add_statistics, block_ranges, locality
from jobs.graphs.tokens import add_tokens
from jobs.planner.corpus import Corpus
from jobs.planner.plan import Plan, PlannedTensor, PlannedVariant
from jobs.planner.request import DataFile
from quantfleet_kernels.formats import FORMATS, tensor_scale
from workers.architectures.base import Role, TensorSpec, input_groups
from workers.stages.export import ExportGguf, ExportImatrix
from workers.stages.quantize import BlockActivity, Encode, Feedback, Importance


class JobDraft(Draft):
    def __init__(self, plan: Plan, cache: Cache, device: str) -> None:
        super().__init__(plan.inputs, plan.model, cache, device)
        self.plan = plan
        self.candidate_files = [self.ingest(file, file.tensors) for file in plan.inputs.request.candidate]
        self.calibration = {corpus: add_tokens(self, corpus) for corpus in plan.calibrations}
        self.evaluation = add_tokens(self, plan.evaluation) if plan.evaluation else None
        self.statistics = {
            corpus: add_statistics(self, tokens) for corpus, tokens in self.calibration.items()
        }
        self._blocks: dict[int | None, list[TensorSpec]] = defaultdict(list)
        for spec in self.model.tensors:
            self._blocks[spec.block].append(spec)
        self._fed_back = {
            t.spec.name for variant in plan.variants for t in variant.tensors if t.method == "gptq"
        }
        self._task_of_block, self._activity = remember(self._block_task), remember(self._add_activity)
        # The files that the job makes or judges, by variant.
        self.exports = {variant.name: self._add_variant(variant) for variant in plan.variants}
        if candidate := plan.inputs.request.candidate:
            self.exports[candidate[0].name] = [self.ingests[file.location] for file in candidate]
        if plan.inputs.request.kind == "imatrix":
            self.exports["imatrix"] = [self._add_imatrix_files(plan.calibrations[0])]
        self.quality: dict[str, Ref] = {}
        if self.evaluation:
            reference = add_reference(self, self.evaluation)
            for name, files in self.exports.items():
                self.quality[name] = add_evaluation(self, self.evaluation, reference, name, files)
        self.targets = [*(ref for files in self.exports.values() for ref in files), *self.quality.values()]

    def tasks_to_run(self) -> list[Task]:
        """At most these, if the draft is still an estimate."""
        return list(self.graph.missing([*self.waiting, *self.later, *self.targets], self.cache))

    def _add_imatrix_files(self, corpus: Corpus) -> Ref:
        datasets = tuple(file.name for file in corpus.files) or ("model-written",)
        output = ExportImatrix(ranges=tuple(self.statistics[corpus].merged), datasets=datasets)
        return self.graph.add(output, Task("export", "imatrix", needs.COPYING))

    def _needs(self, specs: list[TensorSpec]) -> Needs:
        names = {spec.name for spec in specs}
        return needs.encoding(specs, self.device, feedback=not names.isdisjoint(self._fed_back))

    def _block_task(self, block: int) -> Task:
        blocks = next(blocks for blocks in block_ranges(self.model) if block in blocks)
        return Task(
            "quantize", f"block {block}", self._needs(self._blocks[block]), locality("source", blocks)
        )

    def _task(self, spec: TensorSpec) -> Task:
        if spec.block is not None:
            return self._task_of_block(spec.block)
        if spec.role in (Role.EMBEDDING, Role.HEAD):
            return Task("quantize", spec.gguf, self._needs([spec]))
        return Task("quantize", "tensors outside the blocks", needs.COPYING)

    def _sharing_input(self, spec: TensorSpec) -> list[TensorSpec]:
        return next((group for group in input_groups(self._blocks[spec.block]) if spec in group), [spec])

    def _add_activity(self, corpus: Corpus, block: int | None) -> BlockActivity:
        return BlockActivity(
            architecture=self.model.architecture,
            block=block,
            weights=self.source_weights([] if block is None else self._blocks[block]),
            shards=self.statistics[corpus].add_inputs_of(block),
        )

    def _feedback(self, variant: PlannedVariant, tensor: PlannedTensor) -> Feedback | None:
        if tensor.method != "gptq":
            return None
        activity = self._activity(variant.statistics, tensor.spec.block)
        return Feedback(activity=activity, input=self._sharing_input(tensor.spec)[0].name)

    def _tensor_scale(self, tensor: PlannedTensor) -> float:
        """Runtimes that fuse matrices keep one scale for them, so a fused group shares its largest."""
        if not tensor.is_scaled:
            return 1.0
        return tensor_scale(FORMATS[tensor.type], max(map(self.peak, self._sharing_input(tensor.spec))))

    def _importance(self, variant: PlannedVariant, tensor: PlannedTensor) -> Importance | None:
        data, entry = variant.statistics, tensor.imatrix_entry
        if data is None or entry is None:
            return None
        if isinstance(data, DataFile):
            return Importance(imatrix=data.content, entry=entry)
        return Importance(imatrix=self.statistics[data].imatrix_of(tensor.spec.block), entry=entry)

    def _add_variant(self, variant: PlannedVariant) -> list[Ref]:
        contents: dict[str, Ref | tuple[float, ...]] = {**self.model.architecture.computed_tensors()}
        for tensor in variant.tensors:
            spec, scale = tensor.spec, self._tensor_scale(tensor)
            output = Encode(
                source=self.stored(spec),
                transform=spec.transform,
                shape=spec.shape,
                format=tensor.type,
                importance=self._importance(variant, tensor),
                feedback=self._feedback(variant, tensor),
                tensor_scale=scale,
                device="cpu" if FORMATS[tensor.type].is_float else self.device,
            )
            contents[spec.gguf] = self.graph.add(output, self._task(spec))
            # llama.cpp loads `.input_scale` and never reads it, so it is 1.
            contents.update(zip(tensor.scale_names, [(scale,), (1.0,)], strict=False))
        return [
            self.graph.add(
                ExportGguf(
                    header=self.graph.give(file.header),
                    tensors={name: contents[name] for name in file.tensors},
                ),
                Task("export", file.name, needs.COPYING),
            )
            for file in variant.files
        ]
