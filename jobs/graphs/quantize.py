"""The quantize stage of a graph: an output for each batch of tensors, and for AWQ's scales."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial

from cluster.graph import Task
from cluster.outputs import Output, Ref
from jobs.graphs import needs
from jobs.graphs.draft import weight_of
from jobs.graphs.in_order import InOrder
from jobs.graphs.units import QuantizeTasks
from jobs.planner.corpus import Corpus
from jobs.planner.request import DataFile
from jobs.planner.variants import PlannedTensor, PlannedVariant
from quantfleet_kernels.formats import ALL_FORMATS, tensor_scale
from workers.containers.base import Cached, Slot
from workers.containers.gguf.names import gguf_slots
from workers.containers.gguf.transforms import column_order
from workers.model.config import language_config
from workers.model.specs import Fold, Role, TensorSpec, kind_of, module_of
from workers.stages.quantize import Encode
from workers.stages.smooth import Consumer, Norm, SearchScales
from workers.stages.static_scales import ScaleCache, ScaleInputs
from workers.statistics.folding import Folding
from workers.statistics.importance import Given, Importance, Measured
from workers.tensors import Batch
from workers.values import Values
from workers.weights import Encoded, Weight, Weights, WeightTable

_EXPERTS_SAMPLED = 4  # By AWQ, for each kind of matrix.
_TYPICAL_TYPES = ("Q4_K", "Q4_0")  # Gentle scales are searched with the first that fits, whatever the mix.
# AWQ's scales stay within these factors of one. A tensor scale must leave room for the largest.
_LIMIT, _LIMIT_UNDER_A_TENSOR_SCALE = 16.0, 4.0


class VariantEncoding:
    """Adds the outputs that make one variant's tensors. Asked for one tensor, it adds that tensor's batch."""

    def __init__(self, tasks: QuantizeTasks, variant: PlannedVariant, *, in_parallel: bool = False) -> None:
        """`in_parallel` solves a variant of the best effort as the standard one would."""
        self._tasks, self.variant = tasks, variant
        self._draft, self._model = tasks.draft, tasks.draft.model
        is_scaled = bool(variant.folds) and any(
            tensor.choice.is_scaled for tensor in variant.tensors.values()
        )
        self._limit = _LIMIT_UNDER_A_TENSOR_SCALE if is_scaled else _LIMIT
        # These go by the name of the first tensor in a batch.
        self._consumes: dict[str, Folding] = {}
        self._produces: dict[str, tuple[Folding, float]] = {}  # With the offset of a weight or bias.
        # Variants that differ only in their types share most of their outputs.
        folded = (
            (self._limit, *variant.folds) if variant.folds_gently else bool(variant.folds) and variant.name
        )
        self._in_order = None
        if variant.method.in_order and isinstance(variant.statistics, Corpus) and not in_parallel:
            self._in_order = InOrder(tasks, variant.statistics, variant.name, self.weights)
        self._added = tasks.added[variant.tensor_map, variant.statistics, folded, self._in_order]
        self._input_scale = cache(self._add_input_scale)
        for fold in variant.folds:
            if tasks.places[f"{fold.producer}.weight"][1] == 0:
                self._add_fold(fold)

    def _first_in_batch(self, spec: TensorSpec) -> str:
        return self._tasks.places[spec.name][0].specs[0].name

    def _importance(self, tensor: PlannedTensor) -> Importance | None:
        data, spec = self.variant.statistics, tensor.spec
        if data is None:
            return None
        if isinstance(data, DataFile):
            order = column_order(gguf_slots(self._model)[spec.name].transform)
            return Given(imatrix=data.content, entry=tensor.imatrix_entry, order=order)
        return Measured(sums=self._tasks.statistics[data].sums_of(spec.block))

    def _type_to_fold_for(self, tensor: PlannedTensor) -> str | None:
        if not self.variant.folds_gently:
            target = self.variant.target
            open_type = target and target.folded_for.get(tensor.slot.name)
            return open_type or (tensor.type if tensor.gains_from_folding else None)
        fitting = (
            kind for kind in _TYPICAL_TYPES if tensor.spec.shape[-1] % ALL_FORMATS[kind].block_size == 0
        )
        return next(fitting, None) if tensor.spec.role == Role.MATRIX else None

    def _add_fold(self, fold: Fold) -> None:
        kinds: dict[str, list[PlannedTensor]] = defaultdict(list)
        for tensor in (self.variant.tensor(f"{module}.weight") for module in fold.consumers):
            kinds[kind_of(tensor.spec)] += [tensor] if self._type_to_fold_for(tensor) else []
        samples = [
            (alike[:: -(-len(alike) // _EXPERTS_SAMPLED)], len(alike)) for alike in kinds.values() if alike
        ]
        consumers = tuple(
            Consumer(
                values=self._source_values(tensor.spec),
                index=self._tasks.places[tensor.spec.name][1],
                importance=self._importance(tensor),
                format=self._type_to_fold_for(tensor),
                stands_for=count / len(sample),
                has_int8_inputs=tensor.choice.activations == "int8",
            )
            for sample, count in samples
            for tensor in sample
        )
        producer, norm = self.variant.tensor(f"{fold.producer}.weight"), None
        if producer.spec.role == Role.VECTOR and producer.type != "F32":
            norm = Norm(source=self._draft.stored(producer.spec), offset=fold.offset, format=producer.type)
        output = SearchScales(
            consumers=consumers,
            experts=len(self._tasks.places[producer.spec.name][0].specs),
            norm=norm,
            head_size=fold.head_size,
            repeats=fold.repeats,
            limit=self._limit,
            gently=self.variant.folds_gently,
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
        batch = self._tasks.places[spec.name][0].batch
        return Values(batch=batch, from_gguf=self._model.source_transforms.get(spec.name))

    def values(self, slot: Slot) -> Values:
        produces, offset = self._produces.get(name := self._first_in_batch(slot.spec), (None, 0))
        folding = {"consumes": self._consumes.get(name), "produces": produces, "offset": offset}
        return Values(**dict(self._source_values(slot.spec)) | folding | {"to_gguf": slot.transform})

    def _tensor_scale(self, spec: TensorSpec, kind: str) -> float:
        """Runtimes that fuse matrices keep one scale for them, so those of one input share their largest."""

        def peak(spec: TensorSpec) -> float:
            name = self._first_in_batch(spec) if self._consumes and spec.name in self._tasks.places else None
            return self._draft.peak(spec) * self._limit ** (
                (name in self._consumes) + (name in self._produces)
            )

        return tensor_scale(ALL_FORMATS[kind], max(map(peak, self._model.sharing_input(spec))))

    def tensor_scale(self, tensor: PlannedTensor) -> float:
        return self._tensor_scale(tensor.spec, tensor.type) if tensor.choice.is_scaled else 1.0

    def _row_run(self, tensor: PlannedTensor) -> int | None:
        """Experts see too few tokens for feedback across rows, and the head's rows have no runs."""
        spec = tensor.spec
        if not (tensor.solver and tensor.solver.across_rows) or spec.block is None or spec.expert is not None:
            return None
        if spec.name not in self._model.description.specs:  # It is saved in another layout than it runs in.
            return None
        return math.gcd(math.prod(tensor.slot.shape[:-1]), self._model.head_size)

    def _add(self, tensor: PlannedTensor, values: Values) -> Ref:
        spec, corpus, batched = tensor.spec, self.variant.statistics, self._tasks.places[tensor.spec.name][0]
        has_device = tensor.solver and (spec.block is not None or spec.role in (Role.EMBEDDING, Role.HEAD))
        replay = turn = None
        if tensor.solver and tensor.solver.uses_hessians and isinstance(corpus, Corpus):
            turn = self._in_order.turn(spec) if self._in_order else None
            replay = turn.replay if turn else self._tasks.replay(corpus, batched)
        scales_type = self.variant.container.scales_type(self._model) if tensor.solver else None
        scaled = batched.specs if tensor.choice.is_scaled else ()
        output = Encode(
            values=values,
            shape=tensor.slot.shape,
            format=tensor.type,
            scales_type=scales_type,
            importance=self._importance(tensor) if tensor.uses_importance else None,
            replay=replay,
            reference=turn and turn.reference,
            joins_stream=bool(turn and turn.writer == spec.name and not tensor.slot.others),
            keeps_rows=bool(scales_type and (self._in_order or self.variant.target)),
            # Later rows' errors are taken up by the matrices that follow.
            row_run=None if turn and turn.follows_writer else self._row_run(tensor),
            tensor_scales=tuple(self._tensor_scale(each, tensor.type) for each in scaled),
            device=self._draft.device if has_device else "cpu",
        )
        return self._draft.graph.add(output, turn.task if turn else self._tasks.task(batched))

    def _once(self, tensor: PlannedTensor, may_copy: bool) -> Ref | Batch:
        rows = self._first_in_batch(tensor.spec), tensor.slot.transform
        key = *rows, tensor.type, tensor.choice.is_scaled, tensor.solver, may_copy, bool(self.variant.target)
        if key not in self._added:
            values = self.values(tensor.slot)
            is_copied = may_copy and values.batch.tensors[0].type == tensor.type and values.is_as_stored
            self._added[key] = values.batch if is_copied else self._add(tensor, values)
        return self._added[key]

    def add(self, tensor: PlannedTensor) -> Ref:
        ref = self._once(tensor, may_copy=False)
        assert isinstance(ref, Ref)
        return ref

    def _encoded(self, slot: Slot) -> Weight:
        tensor, index = self.variant.tensor_in(slot), self._tasks.places[slot.spec.name][1]
        place = Encoded(
            result=self.add(tensor), index=index, scale=self.tensor_scale(tensor), values=self.values(slot)
        )
        others = tuple(map(self._encoded, slot.others))
        return weight_of(slot.spec, place=place, shape=slot.shape, transform=slot.transform, others=others)

    def weights(self, specs: Sequence[TensorSpec], encoded: Collection[str]) -> Weights:
        """The source's, but for those of `encoded` that are quantized. No file need be written."""
        slots = (self.variant.tensor_map.slots[name] for name in encoded)
        own = {
            s.spec.name: self._encoded(s)
            for s in sorted(slots, key=lambda s: s.spec.name)
            if self.variant.tensor_in(s).solver
        }
        return Weights(table=WeightTable(tensors=self._draft.source_weights(specs).tensors | own))

    def stored_or_encoded(self, tensor: PlannedTensor) -> Ref | Batch:
        """The source's own batch, where that needs no change."""
        return self._once(tensor, may_copy=True)

    def _add_static_scale(self, block: int | None, of_sums: Callable[..., Output]) -> Ref:
        corpus = self.variant.statistics
        assert isinstance(corpus, Corpus)
        statistics = self._tasks.statistics[corpus]
        task = Task("quantize", f"static scales of range {statistics.range_of(block)}", needs.SMALL)
        return self._draft.graph.add(of_sums(sums=statistics.sums_of(block)), task)

    def _add_input_scale(self, block: int | None, kind: str) -> Ref:
        slots = self.variant.tensor_map.slots
        firsts = (spec for spec in self._model.blocks[block] if self._tasks.places[spec.name][1] == 0)
        readers = tuple(self.values(slots[spec.name]) for spec in firsts if kind_of(spec) == kind)
        return self._add_static_scale(block, partial(ScaleInputs, readers=readers))

    def add_input_scale(self, tensor: PlannedTensor) -> Ref:
        return self._input_scale(tensor.spec.block, kind_of(self._model.sharing_input(tensor.spec)[0]))

    def add_cache_scale(self, output: PlannedTensor, of: Cached) -> Ref:
        """For the attention that ends in that matrix."""
        spec, folds = output.spec, self.variant.folds if of == "values" else ()
        producers = (f"{fold.producer}.weight" for fold in folds if spec.module in fold.consumers)
        matrices = (name for name in producers if self.variant.tensor(name).spec.role == Role.MATRIX)
        folded = next((self._produces[name][0] for name in matrices), None)
        # Layers that read one cache must agree on its scale, so there only what they share may decide it.
        covers_queries = of == "keys" and not language_config(self._model.config).get("num_kv_shared_layers")
        scale = partial(
            ScaleCache, attention=module_of(spec.module), of=of, folded=folded, covers_queries=covers_queries
        )
        return self._add_static_scale(spec.block, scale)
