"""Shares quantizing out: a task for each block or run of experts, with a batch for each kind of matrix."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from cluster.graph import Needs, Task
from cluster.outputs import Ref
from jobs.graphs import needs
from jobs.graphs.draft import Draft
from jobs.graphs.passes import Statistics
from jobs.graphs.ranges import locality, tasks_for_experts, tensors_of_range
from jobs.planner.corpus import Corpus
from workers.containers.base import Slot, TensorMap
from workers.model.specs import Role, TensorSpec, kind_of
from workers.statistics.replay import Replay
from workers.tensors import Batch


class Unit(NamedTuple):
    """What one task quantizes: a block, or where that is too much, a run of its experts or all else in it."""

    block: int | None
    experts: range | None = None


class Batched(NamedTuple):
    specs: list[TensorSpec]
    batch: Batch
    unit: Unit


class QuantizeTasks:
    """What all variants share: the tasks, their batches, and the replays that give Hessians."""

    def __init__(self, draft: Draft, statistics: Mapping[Corpus, Statistics]) -> None:
        self.draft, self.statistics, model = draft, statistics, draft.model
        self._feeds_back = any(variant.method.uses_hessians for variant in draft.plan.variants)
        self._task, self._replay = cache(self._make_task), cache(self._make_replay)
        self.added: dict[object, dict[object, Ref | Batch]] = defaultdict(dict)
        self.batch_starts = cache(self._find_batch_starts)
        self._runs = cache(self._runs_of_experts)
        self._units: dict[Unit, list[TensorSpec]] = defaultdict(list)
        alike: dict[tuple[object, ...], list[TensorSpec]] = defaultdict(list)
        maps = dict.fromkeys(variant.tensor_map for variant in draft.plan.variants)
        specs = {slot.spec.name: slot.spec for each in maps for slot in each.slots.values()}
        for spec in ({spec.name: spec for spec in model.tensors} | specs).values():
            self._units[unit := self._unit(spec)].append(spec)
            kind = spec.name if spec.block is None else kind_of(spec)
            alike[unit, kind, spec.shape, draft.stored(spec).type].append(spec)
        self.places: dict[str, tuple[Batched, int]] = {}  # By TensorSpec.name.
        for group in alike.values():
            batched = self._batched(sorted(group, key=lambda spec: spec.expert or 0))
            self.places |= {spec.name: (batched, index) for index, spec in enumerate(batched.specs)}

    def _batched(self, specs: list[TensorSpec]) -> Batched:
        model = self.draft.model
        batch = Batch(
            tensors=tuple(map(self.draft.stored, specs)),
            modules=tuple(model.input_module(spec) if model.can_run else spec.module for spec in specs),
            inputs=tuple(spec.input for spec in specs),
            columns=specs[0].shape[-1] if specs[0].shape else 1,
            first_expert=specs[0].expert,
        )
        return Batched(specs, batch, self._unit(specs[0]))

    def _find_batch_starts(self, tensor_map: TensorMap, stack: str) -> list[Slot]:
        return [slot for slot in tensor_map.stacks[stack] if self.places[slot.spec.name][1] == 0]

    def _runs_of_experts(self, block: int) -> list[range]:
        count, experts = tasks_for_experts(self.draft.model, block), self.draft.model.experts
        return [range(experts * n // count, experts * (n + 1) // count) for n in range(count) if count > 1]

    def _unit(self, spec: TensorSpec) -> Unit:
        runs = [] if spec.expert is None or spec.block is None else self._runs(spec.block)
        return Unit(spec.block, next((run for run in runs if spec.expert in run), None))

    def _first_replayed(self, block: int | None) -> int:
        last = self.draft.model.network.block_count - 1 if block is None else block
        return last - last % self.draft.input_stride

    def _replayed(self, unit: Unit) -> list[TensorSpec]:
        """The weights that it takes to get from the nearest stored inputs to the unit's."""
        model = self.draft.model
        end = model.network.block_count if unit.block is None else min(unit.block, model.network.block_count)
        before = tensors_of_range(model, range(self._first_replayed(unit.block), end))
        if unit.block is None:
            return before
        if unit.block in model.description.blocks_that_read_experts:
            return before + model.blocks[unit.block]
        return before + self._units[Unit(unit.block)] + (self._units[unit] if unit.experts else [])

    def _needs(self, unit: Unit, specs: list[TensorSpec]) -> Needs:
        replayed = self._replayed(unit) if self._feeds_back else None
        return needs.encoding(specs, self.draft.device, replayed, len(self.draft.plan.variants))

    def _make_task(self, unit: Unit) -> Task:
        label = f"block {unit.block}" + (f", experts from {unit.experts.start}" if unit.experts else "")
        ranges = self.draft.ranges if self.draft.model.can_run else []
        places = (locality("source", blocks) for blocks in ranges if unit.block in blocks)
        return Task("quantize", label, self._needs(unit, self._units[unit]), next(places, None))

    def task(self, batched: Batched) -> Task:
        if batched.unit.block is not None:
            return self._task(batched.unit)
        (spec,) = batched.specs
        if spec.role in (Role.EMBEDDING, Role.HEAD):
            return Task("quantize", spec.name, self._needs(batched.unit, [spec]))
        return Task("quantize", "tensors outside the blocks", needs.COPYING)

    def _make_replay(self, corpus: Corpus, unit: Unit) -> Replay:
        network, statistics = self.draft.model.network, self.statistics[corpus]
        first = self._first_replayed(unit.block)
        return Replay(
            network=network,
            first_block=first,
            block=network.block_count if unit.block is None else unit.block,
            weights=self.draft.source_weights(self._replayed(unit)),
            shards=statistics.add_inputs_of(first) if first else statistics.shards,
        )

    def replay(self, corpus: Corpus, batched: Batched) -> Replay:
        return self._replay(corpus, batched.unit)
