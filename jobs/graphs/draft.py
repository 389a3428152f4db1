"""A graph in the making. Keys depend on tensor and token digests, which earlier tasks must first supply."""

from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache, partial
from typing import Any

from cluster.cache import Cache
from cluster.graph import Graph
from cluster.outputs import Ref, V
from jobs.graphs import needs
from jobs.graphs.ranges import block_ranges, input_stride, tensors_of_range
from jobs.planner.plan import Plan
from workers.containers.base import Slot, TensorType
from workers.model.specs import Role, TensorSpec
from workers.tensors import StoredTensor
from workers.weights import Weight, Weights, WeightTable

WeightsOf = Callable[[range | None], Weights]  # A range of blocks, or None for the head.


def weight_of(spec: TensorSpec, **where: Any) -> Weight:
    measured = spec.role == Role.MATRIX and spec.is_reached
    return Weight(module=spec.module, block=spec.block, measured=measured, **where)


def weight_in(slot: Slot, simulated: TensorType | None = None) -> Weight:
    """For a tensor that is read back from a file. `simulated` says what a runtime rounds beside it."""
    stored: dict[str, Any] = {"place": slot.key, "shape": slot.shape, "transform": slot.transform}
    if simulated:
        stored |= {"activations": simulated.activations, "scales_cache": simulated.scales_cache}
    return weight_of(slot.spec, others=tuple(map(weight_in, slot.others)), **stored)


class Draft:
    """While `waiting` is not empty the graph is an estimate: run those outputs, then draft again."""

    def __init__(self, plan: Plan, cache: Cache, device: str) -> None:
        self.plan, self.cache, self.device = plan, cache, device
        self.inputs, self.model, self.recipe = plan.inputs, plan.model, plan.inputs.request.recipe
        self.graph = Graph(plan.inputs.request.name)
        self.graph.given |= {blob: (data,) for blob, data in plan.inputs.contents.items()}
        self.waiting: list[Ref] = []
        self.later: list[Ref] = []  # It will wait for these too, once their keys are known.
        self.is_exact = True  # Whether all that earlier phases waited for is known.
        # The ingest stage fills these, by the source's names: each tensor, and its largest magnitude.
        self.tensors: dict[str, StoredTensor] = {}
        self.peaks: dict[str, float] = {}
        # Every variant asks for the same of these.
        self.forward_needs = lru_cache(None)(partial(needs.forward_pass, self.model, device=device))
        self.source_range = lru_cache(None)(
            lambda blocks: self.source_weights(tensors_of_range(self.model, blocks))
        )
        self.tables: dict[object, WeightTable] = {}
        self._source_weights: dict[str, Weight] = {}

    @cached_property
    def input_stride(self) -> int:
        return input_stride(self.model)

    @cached_property
    def ranges(self) -> list[range]:
        return block_ranges(self.model, self.input_stride)

    def next_phase(self) -> None:
        """What is added from here on may depend on what has been waited for so far."""
        self.is_exact = not self.waiting

    def result(self, ref: Ref, kind: type[V], *, stands_alone: bool = False) -> V | None:
        """The result if the cache has it. If not, the draft waits for it."""
        if not (self.is_exact or stands_alone):
            self.later.append(ref)
        elif found := self.cache.find([ref.key]):
            return found[ref.key].read(kind)
        else:
            self.waiting.append(ref)
        return None

    def read(self, ref: Ref, kind: type[V]) -> V:
        """For a result that has been made or found."""
        return self.cache.results[ref.key].read(kind)

    def stored(self, spec: TensorSpec) -> StoredTensor:
        return self.tensors[self.model.source_name(spec)]

    def peak(self, spec: TensorSpec) -> float:
        return self.peaks[self.model.source_name(spec)]

    def source_weights(self, specs: Iterable[TensorSpec]) -> Weights:
        def weight(spec: TensorSpec) -> Weight:
            if spec.name not in self._source_weights:
                stored, transform = self.stored(spec), self.model.source_transforms.get(spec.name)
                self._source_weights[spec.name] = weight_of(
                    spec, place=stored, shape=stored.shape, transform=transform
                )
            return self._source_weights[spec.name]

        return Weights(table=WeightTable(tensors={spec.name: weight(spec) for spec in specs}))
