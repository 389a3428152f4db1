"""The quantize stage of a graph: an output for each tensor, in a task for each block or run of experts."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from cluster.graph import Task
from cluster.outputs import Ref
from jobs.graphs import needs
from jobs.graphs.draft import Draft
from jobs.graphs.passes import Statistics, block_ranges, locality
from jobs.planner.corpus import Corpus
from jobs.planner.request import DataFile
from jobs.planner.variants import PlannedTensor, PlannedVariant
from quantfleet_kernels.formats import ALL_FORMATS, tensor_scale
from workers.containers.gguf.names import gguf_slots
from workers.containers.gguf.transforms import column_order
from workers.model.specs import Fold, Role, TensorSpec, kind_of, parameters
from workers.stages.quantize import Encode, Feedback, Values
from workers.stages.smooth import Consumer, Norm, ScaleInputs, SearchScales
from workers.statistics.folding import Folding
from workers.statistics.importance import Given, Importance, Measured
from workers.statistics.replay import MatrixInput, Replay

_EXPERTS_IN_A_TASK = 16
_EXPERT_PARAMETERS_IN_A_TASK = 2 * 10**8
_EXPERTS_SAMPLED = 4  # By AWQ, for each kind of matrix.
# AWQ's scales stay within these factors of one. A tensor scale must leave room for the largest.
_LIMIT, _LIMIT_UNDER_A_TENSOR_SCALE = 16.0, 4.0


class _Unit(NamedTuple):
    """What one task quantizes: a block without its experts, or a run of the experts of one mixture."""

    block: int | None
    mixture: str | None = None
    first_expert: int | None = None


class QuantizeTasks:
    """What all variants share: the tasks, and the replays that give Hessians."""

    def __init__(self, draft: Draft, statistics: Mapping[Corpus, Statistics]) -> None:
        self.draft, self.statistics, variants = draft, statistics, draft.plan.variants
        self._feeds_back = any(variant.method.uses_hessians for variant in variants)
        specs = dict.fromkeys(
            [*draft.model.tensors, *(t.spec for variant in variants for t in variant.tensors)]
        )
        one_expert = [spec for spec in specs if spec.expert == 0 and spec.role == Role.MATRIX][:3]
        fitting = _EXPERT_PARAMETERS_IN_A_TASK // max(parameters(one_expert), 1)
        self._experts_each = max(1, min(_EXPERTS_IN_A_TASK, fitting))
        self._units: dict[_Unit, list[TensorSpec]] = defaultdict(list)
        for spec in specs:
            self._units[self._unit(spec)].append(spec)
        self._ranges = block_ranges(draft.model) if draft.model.can_run else []
        self._unit_task, self._unit_replay = cache(self._make_task), cache(self._make_replay)

    def _unit(self, spec: TensorSpec) -> _Unit:
        if spec.expert is None or spec.block is None:
            return _Unit(spec.block)
        return _Unit(
            spec.block, spec.module.rsplit(".", 2)[0], spec.expert - spec.expert % self._experts_each
        )

    def _make_task(self, unit: _Unit) -> Task:
        label = f"block {unit.block}" + (f", experts from {unit.first_expert}" if unit.mixture else "")
        required = needs.encoding(self._units[unit], self.draft.device, feedback=self._feeds_back)
        places = (locality("source", blocks) for blocks in self._ranges if unit.block in blocks)
        return Task("quantize", label, required, next(places, None))

    def task(self, spec: TensorSpec) -> Task:
        if spec.block is not None:
            return self._unit_task(self._unit(spec))
        if spec.role in (Role.EMBEDDING, Role.HEAD):
            return Task(
                "quantize", spec.name, needs.encoding([spec], self.draft.device, feedback=self._feeds_back)
            )
        return Task("quantize", "tensors outside the blocks", needs.COPYING)

    def _make_replay(self, corpus: Corpus, unit: _Unit) -> Replay:
        model, specs = self.draft.model, []
        if unit.mixture:
            # A mixture may hold more than its experts, such as a norm that follows each of them.
            inside, rest = f"{unit.mixture}.", self._units[_Unit(unit.block)]
            specs = self._units[unit] + [spec for spec in rest if spec.name.startswith(inside)]
        elif unit.block is not None:
            reads_experts = unit.block in model.description.blocks_that_read_experts
            specs = model.around_blocks + (model.blocks[unit.block] if reads_experts else self._units[unit])
        return Replay(
            network=model.network,
            block=unit.block,
            weights=self.draft.source_weights(specs),
            shards=self.statistics[corpus].add_inputs_of(unit.block),
            mixture=unit.mixture,
        )

    def replay(self, corpus: Corpus, spec: TensorSpec) -> Replay:
        return self._unit_replay(corpus, self._unit(spec))


class VariantEncoding:
    """Adds the outputs that make one variant's tensors."""

    def __init__(self, tasks: QuantizeTasks, variant: PlannedVariant) -> None:
        self._tasks, self._variant = tasks, variant
        self._draft, self._model = tasks.draft, tasks.draft.model
        self.tensors = {tensor.spec.name: tensor for tensor in variant.tensors}
        is_scaled = any(tensor.choice.is_scaled for tensor in variant.tensors)
        self._limit = _LIMIT_UNDER_A_TENSOR_SCALE if is_scaled else _LIMIT
        self._consumes: dict[str, Folding] = {}  # By the name of each matrix.
        self._produces: dict[
            str, tuple[Folding, float]
        ] = {}  # By the name of a weight or bias, with its offset.
        self._input_scale = cache(self._add_input_scale)
        for fold in variant.folds:
            self._add_fold(fold)

    def _importance(self, tensor: PlannedTensor) -> Importance | None:
        data, spec = self._variant.statistics, tensor.spec
        if data is None or not tensor.uses_importance:
            return None
        if isinstance(data, DataFile):
            order = column_order(gguf_slots(self._model)[spec.name].transform)
            where = {"entry": tensor.imatrix_entry, "expert": spec.expert, "order": order}
            return Given(imatrix=data.content, columns=spec.shape[-1], **where)
        sums = self._tasks.statistics[data].sums_of(spec.block)
        return Measured(sums=sums, module=self._model.input_module(spec), columns=spec.shape[-1])

    def _add_fold(self, fold: Fold) -> None:
        kinds: dict[str, list[PlannedTensor]] = defaultdict(list)
        for tensor in (self.tensors[f"{module}.weight"] for module in fold.consumers):
            kinds[kind_of(tensor.spec)] += [tensor] if tensor.uses_importance else []
        samples = [
            (alike[:: -(-len(alike) // _EXPERTS_SAMPLED)], len(alike)) for alike in kinds.values() if alike
        ]
        consumers = tuple(
            Consumer(
                values=self._source_values(tensor.spec),
                importance=self._importance(tensor),
                format=tensor.type,
                stands_for=count / len(sample),
            )
            for sample, count in samples
            for tensor in sample
        )
        producer, norm = self.tensors[f"{fold.producer}.weight"], None
        if producer.spec.role == Role.VECTOR and producer.type != "F32":
            norm = Norm(source=self._draft.stored(producer.spec), offset=fold.offset, format=producer.type)
        output = SearchScales(
            consumers=consumers, norm=norm, head_size=fold.head_size, repeats=fold.repeats, limit=self._limit
        )
        required = needs.decoding(*(tensor.spec for sample, _ in samples for tensor in sample))
        scales = self._draft.graph.add(
            output, Task("quantize", f"scales of block {producer.spec.block}", required)
        )
        self._produces[f"{fold.producer}.weight"] = Folding(scales=scales), fold.offset
        self._produces[f"{fold.producer}.bias"] = Folding(scales=scales), 0
        folding = Folding(scales=scales, head_size=fold.head_size, repeats=fold.repeats)
        self._consumes |= {f"{module}.weight": folding for module in fold.consumers}

    def _source_values(self, spec: TensorSpec) -> Values:
        return Values(source=self._draft.stored(spec), from_gguf=self._model.source_transforms.get(spec.name))

    def values(self, tensor: PlannedTensor) -> Values:
        produces, offset = self._produces.get(name := tensor.spec.name, (None, 0))
        folding = {"consumes": self._consumes.get(name), "produces": produces, "offset": offset}
        return self._source_values(tensor.spec).model_copy(
            update=folding | {"to_gguf": tensor.slot.transform}
        )

    def tensor_scale(self, tensor: PlannedTensor) -> float:
        """Runtimes that fuse matrices keep one scale for them, so those of one input share their largest."""
        if not tensor.choice.is_scaled:
            return 1.0
        peaks = (
            self._draft.peak(spec)
            * self._limit ** ((spec.name in self._consumes) + (spec.name in self._produces))
            for spec in self._model.sharing_input(tensor.spec)
        )
        return tensor_scale(ALL_FORMATS[tensor.type], max(peaks))

    def _feedback(self, tensor: PlannedTensor) -> Feedback | None:
        spec, corpus = tensor.spec, self._variant.statistics
        if not (tensor.solver and tensor.solver.uses_hessians and isinstance(corpus, Corpus)):
            return None
        wanted = MatrixInput(
            module=spec.input,
            columns=spec.shape[-1],
            order=column_order(tensor.slot.transform),
            folding=self._consumes.get(spec.name),
        )
        return Feedback(replay=self._tasks.replay(corpus, spec), input=wanted)

    def add(self, tensor: PlannedTensor) -> Ref:
        spec = tensor.spec
        has_device = tensor.solver and (spec.block is not None or spec.role in (Role.EMBEDDING, Role.HEAD))
        output = Encode(
            values=self.values(tensor),
            shape=tensor.slot.shape,
            format=tensor.type,
            importance=self._importance(tensor),
            feedback=self._feedback(tensor),
            tensor_scale=self.tensor_scale(tensor),
            device=self._draft.device if has_device else "cpu",
        )
        return self._draft.graph.add(output, self._tasks.task(spec))

    def _add_input_scale(self, block: int | None, kind: str) -> Ref:
        corpus = self._variant.statistics
        assert isinstance(corpus, Corpus)
        statistics = self._tasks.statistics[corpus]
        alike = (spec for spec in self._model.blocks[block] if kind_of(spec) == kind)
        foldings = {spec.module: self._consumes.get(spec.name) for spec in alike}
        output = ScaleInputs(sums=statistics.sums_of(block), foldings=foldings)
        label = f"input scales of range {statistics.range_of(block)}"
        return self._draft.graph.add(output, Task("quantize", label, needs.SMALL))

    def add_input_scale(self, tensor: PlannedTensor) -> Ref:
        return self._input_scale(tensor.spec.block, kind_of(self._model.sharing_input(tensor.spec)[0]))
