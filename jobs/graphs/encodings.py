"""The quantize stage of a graph: an output for each tensor, in a task for each block or run of experts."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cache

from cluster.graph import Task
from cluster.outputs import Ref
from jobs.graphs import needs
from jobs.graphs.draft import Draft
from jobs.graphs.passes import Statistics, block_ranges, locality
from jobs.planner.corpus import Corpus
from jobs.planner.request import DataFile
from jobs.planner.variants import PlannedTensor, PlannedVariant
from quantfleet_kernels.formats import ALL_FORMATS, tensor_scale
from workers.architectures.specs import Fold, Role, TensorSpec
from workers.architectures.transforms import PlusOne, Transposed
from workers.stages.quantize import BlockActivity, Encode, Feedback, MatrixInput, Values
from workers.stages.smooth import Consumer, Norm, ScaleInputs, SearchScales
from workers.stages.statistics import Folding, Importance

_EXPERTS_IN_A_TASK = 16
_EXPERT_PARAMETERS_IN_A_TASK = 2 * 10**8
_CONSUMERS_SAMPLED = 8
# AWQ's scales stay within these factors of one. A tensor scale leaves room for them unseen.
_LIMIT, _LIMIT_UNDER_A_TENSOR_SCALE = 16.0, 4.0

Unit = tuple[int | None, int | None]  # A block, and perhaps a run of its experts.


class Encoders:
    """What all variants share: the tasks, and the replays that give Hessians."""

    def __init__(self, draft: Draft, statistics: Mapping[Corpus, Statistics], feeds_back: bool) -> None:
        self.draft, self.statistics, self._feeds_back = draft, statistics, feeds_back
        one_expert = [spec for spec in draft.model.tensors if spec.expert == 0][:3]
        fitting = _EXPERT_PARAMETERS_IN_A_TASK // max(needs.parameters(one_expert), 1)
        self._experts_each = max(1, min(_EXPERTS_IN_A_TASK, fitting))
        self._units: dict[Unit, list[TensorSpec]] = defaultdict(list)
        for spec in draft.model.tensors:
            self._units[self._unit(spec)].append(spec)
        self._unit_task, self._unit_activity = cache(self._make_task), cache(self._make_activity)

    def _unit(self, spec: TensorSpec) -> Unit:
        return spec.block, None if spec.expert is None else spec.expert // self._experts_each

    def _make_task(self, unit: Unit) -> Task:
        (block, run), specs, model = unit, self._units[unit], self.draft.model
        label = f"block {block}" + ("" if run is None else f", experts from {run * self._experts_each}")
        required = needs.encoding(specs, self.draft.device, feedback=self._feeds_back)
        ranges = (blocks for blocks in (block_ranges(model) if model.known else []) if block in blocks)
        return Task(
            "quantize", label, required, next((locality("source", blocks) for blocks in ranges), None)
        )

    def task(self, spec: TensorSpec) -> Task:
        if spec.block is not None:
            return self._unit_task(self._unit(spec))
        if spec.role in (Role.EMBEDDING, Role.HEAD):
            required = needs.encoding([spec], self.draft.device, feedback=self._feeds_back)
            return Task("quantize", spec.gguf or spec.name, required)
        return Task("quantize", "tensors outside the blocks", needs.COPYING)

    def _make_activity(self, corpus: Corpus, unit: Unit) -> BlockActivity:
        block, run = unit
        specs = [] if block is None else self._units[unit]
        routers = [spec for spec in self._units[block, None] if spec.role == Role.ROUTER]
        return BlockActivity(
            architecture=self.draft.model.architecture,
            block=block,
            weights=self.draft.source_weights(specs if run is None else specs + routers),
            shards=self.statistics[corpus].add_inputs_of(block),
            is_experts=run is not None,
        )

    def activity(self, corpus: Corpus, spec: TensorSpec) -> BlockActivity:
        return self._unit_activity(corpus, self._unit(spec))


class Encodings:
    """One variant's tensors."""

    def __init__(self, shared: Encoders, variant: PlannedVariant) -> None:
        self._shared, self._draft, self._model, self._variant = (
            shared,
            shared.draft,
            shared.draft.model,
            variant,
        )
        self._is_gguf = variant.scheme is None
        self._by_name = {tensor.spec.name: tensor for tensor in variant.tensors}
        is_scaled = any(tensor.choice.is_scaled for tensor in variant.tensors)
        self._limit = _LIMIT_UNDER_A_TENSOR_SCALE if is_scaled else _LIMIT
        self._consumes: dict[str, Folding] = {}  # By module.
        self._produces: dict[str, Folding] = {}
        self.input_scale = cache(self._add_input_scale)
        for fold in variant.folds:
            self._add_fold(fold)

    def _importance(self, tensor: PlannedTensor) -> Importance | None:
        data, spec = self._variant.statistics, tensor.spec
        if data is None or tensor.imatrix_entry is None:
            return None
        return Importance(
            imatrix=data.content
            if isinstance(data, DataFile)
            else self._shared.statistics[data].imatrix_of(spec.block),
            entry=tensor.imatrix_entry,
            columns=spec.shape[-1],
            expert=spec.expert,
            unshuffle=None if self._is_gguf else spec.shuffle,
        )

    def _add_fold(self, fold: Fold) -> None:
        tensors = (self._by_name[f"{module}.weight"] for module in fold.consumers)
        measured = [(tensor, importance) for tensor in tensors if (importance := self._importance(tensor))]
        consumers = tuple(
            Consumer(
                source=self._draft.stored(tensor.spec),
                transform=None if self._model.header else tensor.spec.transform,
                importance=importance,
                format=tensor.type,
            )
            for tensor, importance in measured[:: -(-len(measured) // _CONSUMERS_SAMPLED)]
        )
        producer, norm = self._by_name[f"{fold.producer}.weight"], None
        if producer.spec.role == Role.VECTOR and producer.type != "F32":
            norm = Norm(
                source=self._draft.stored(producer.spec), offset=_offset(producer.spec), format=producer.type
            )
        output = SearchScales(
            consumers=consumers, norm=norm, head_size=fold.head_size, repeats=fold.repeats, limit=self._limit
        )
        task = Task(
            "quantize",
            f"scales of block {producer.spec.block}",
            needs.decoding(*(t.spec for t, _ in measured)),
        )
        scales = self._draft.graph.add(output, task)
        self._produces[fold.producer] = Folding(scales=scales)
        folding = Folding(scales=scales, head_size=fold.head_size, repeats=fold.repeats)
        self._consumes |= dict.fromkeys(fold.consumers, folding)

    def _consumed(self, spec: TensorSpec) -> Folding | None:
        return self._consumes.get(spec.module) if spec.name.endswith(".weight") else None

    def values(self, spec: TensorSpec) -> Values:
        consumes, produces = self._consumed(spec), self._produces.get(spec.module)
        is_folded = bool(consumes or produces)
        is_in_form = bool(self._model.header) and not is_folded
        return Values(
            source=self._draft.stored(spec),
            from_gguf=spec.transform if self._model.header and is_folded else None,
            to_gguf=spec.transform if self._is_gguf and not is_in_form else None,
            is_transposed=is_folded and isinstance(spec.transform, Transposed),
            consumes=consumes,
            produces=produces,
            offset=_offset(spec) if produces else 0,
        )

    def tensor_scale(self, tensor: PlannedTensor) -> float:
        """Runtimes that fuse matrices keep one scale for them, so a fused group shares its largest."""
        if not tensor.choice.is_scaled:
            return 1.0
        peaks = (
            self._draft.peak(spec)
            * self._limit ** ((spec.module in self._consumes) + (spec.module in self._produces))
            for spec in self._model.sharing_input(tensor.spec)
        )
        return tensor_scale(ALL_FORMATS[tensor.type], max(peaks))

    def _feedback(self, tensor: PlannedTensor) -> Feedback | None:
        spec, corpus = tensor.spec, self._variant.statistics
        if tensor.solver != "gptq" or not isinstance(corpus, Corpus):
            return None
        wanted = MatrixInput(
            name=self._model.sharing_input(spec)[0].name,
            shuffle=spec.shuffle if self._is_gguf else None,
            folding=self._consumed(spec),
        )
        return Feedback(activity=self._shared.activity(corpus, spec), input=wanted)

    def add(self, tensor: PlannedTensor) -> Ref:
        spec = tensor.spec
        output = Encode(
            values=self.values(spec),
            shape=spec.shape if self._is_gguf else spec.source_shape,
            format=tensor.type,
            importance=self._importance(tensor),
            feedback=self._feedback(tensor),
            tensor_scale=self.tensor_scale(tensor),
            device=self._draft.device if tensor.solver and (spec.block is not None or spec.gguf) else "cpu",
        )
        return self._draft.graph.add(output, self._shared.task(spec))

    def _add_input_scale(self, gguf: str) -> Ref:
        stack, corpus = self._model.stacks[gguf], self._variant.statistics
        assert isinstance(corpus, Corpus)
        statistics = self._shared.statistics[corpus]
        output = ScaleInputs(
            statistics=statistics.imatrix_of(stack[0].block),
            entry=gguf,
            unshuffle=stack[0].shuffle,
            foldings=tuple(map(self._consumed, stack)),
        )
        label = f"input scales of range {statistics.range_of(stack[0].block)}"
        return self._draft.graph.add(output, Task("quantize", label, needs.SMALL))


def _offset(spec: TensorSpec) -> float:
    return float(isinstance(spec.transform, PlusOne))
