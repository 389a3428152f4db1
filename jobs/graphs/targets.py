"""From a target size to the mix that measures best within it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial

from cluster.graph import Task
from cluster.outputs import Ref
from jobs.graphs import needs
from jobs.graphs.draft import Draft, WeightsOf
from jobs.graphs.passes import Statistics, add_evaluations, add_statistics
from jobs.graphs.quantize import VariantEncoding
from jobs.graphs.ranges import locality, tensors_of_range
from jobs.graphs.tokens import Tokens, some_windows
from jobs.graphs.units import QuantizeTasks
from jobs.planner.corpus import Corpus
from jobs.planner.solvers import VariantPlanner
from jobs.planner.target import with_measured_types
from jobs.planner.variants import PlannedTensor, PlannedVariant, Target
from jobs.policy.rules import Choice
from workers.data.windows import evenly, held_out_windows, trained_windows
from workers.model.specs import Role, TensorSpec
from workers.stages.allocate import Allocate, Allocations
from workers.stages.costs import Candidate, EstimateBlockCosts, EstimateVocabularyCosts
from workers.stages.evaluate import Quality
from workers.stages.gradients import SENSITIVITY_STAGE as STAGE
from workers.stages.gradients import PassBack, SampleLabels
from workers.weights import Weights

_GRADIENT_WINDOWS = 8
_KEPT_ASIDE_WINDOWS = 8


def _for_gradients(count: int) -> list[int]:
    return evenly(trained_windows(count), _GRADIENT_WINDOWS)


def _kept_aside(count: int) -> list[int]:
    return evenly(held_out_windows(count) or [0], _KEPT_ASIDE_WINDOWS)


@dataclass(frozen=True)
class _Backward:
    tokens: Tokens
    forward: Statistics
    sampled: list[Ref]  # By shard.
    gradients: list[list[Ref]]  # By range, then by shard.


def _add_backward(draft: Draft, tokens: Tokens) -> _Backward:
    model, forward = draft.model, add_statistics(draft, tokens, for_gradients=True)
    shared = {"network": model.network, "device": draft.device}
    sizes = draft.recipe.shard_windows, tokens.corpus.width, draft.device
    sampled = []
    for index, inputs in enumerate(forward.add_inputs_of(None)):
        labels = SampleLabels(
            weights=draft.source_weights(model.around_head), inputs=inputs, seed=index, **shared
        )
        label = f"labels for shard {index + 1} of {tokens.label}"
        sampled.append(draft.graph.add(labels, Task(STAGE, label, needs.scoring(model, *sizes))))
    by_range = [sampled]
    for blocks in reversed(forward.ranges):
        weights, place = draft.source_range(blocks), locality("source", blocks)
        ends = {"first_block": blocks.start, "end_block": blocks.stop}
        required = needs.forward_pass(model, blocks, *sizes)
        refs = []
        for index, (inputs, above) in enumerate(
            zip(forward.add_inputs_of(blocks.start), by_range[-1], strict=True)
        ):
            task = Task(STAGE, f"{place}, shard {index + 1} of {tokens.label}", required, place)
            refs.append(
                draft.graph.add(PassBack(weights=weights, inputs=inputs, above=above, **ends, **shared), task)
            )
        by_range.append(refs)
    return _Backward(tokens, forward, sampled, by_range[:0:-1])


class _Costs:
    """Adds the estimates for one calibration text. All sizes share them."""

    def __init__(self, draft: Draft, calibration: Tokens) -> None:
        self._draft, self._back = (
            draft,
            _add_backward(draft, some_windows(draft, calibration, _for_gradients)),
        )
        self._shared = {"network": draft.model.network, "device": draft.device}
        self._of_block, self._added = cache(self._prepare_block), dict[tuple[str, Ref], Ref]()

    def _prepare_block(self, block: int) -> tuple[partial[EstimateBlockCosts], Task]:
        draft, model, back = self._draft, self._draft.model, self._back
        output = partial(
            EstimateBlockCosts,
            block=block,
            weights=draft.source_weights(model.around_blocks + model.blocks[block]),
            inputs=back.forward.add_inputs_of(block),
            gradients=tuple(back.gradients[back.forward.range_of(block)]),
            **self._shared,
        )
        required = needs.estimating_costs(model.blocks[block], back.tokens.corpus.tokens, draft.device)
        return output, Task(STAGE, f"block {block}", required)

    def _add(self, spec: TensorSpec, candidate: Candidate) -> Ref:
        draft, model, back = self._draft, self._draft.model, self._back
        if spec.block is not None:
            output, task = self._of_block(spec.block)
            return draft.graph.add(output(candidate=candidate), task)
        lookups = zip(back.tokens.shards, back.gradients[0], strict=True)
        end = EstimateVocabularyCosts(
            weights=draft.source_weights(model.around_blocks),
            candidate=candidate,
            lookups=tuple(lookups) if spec.role == Role.EMBEDDING else (),
            predictions=tuple(back.sampled) if spec == model.head else (),
            **self._shared,
        )
        return draft.graph.add(
            end, Task(STAGE, candidate.name, needs.estimating_costs([spec], 0, draft.device))
        )

    def add(self, name: str, encoding: VariantEncoding, tensor: PlannedTensor) -> Ref:
        """For the batch that the tensor begins. Its cost goes to `name`."""
        encoded, slot = encoding.add(tensor), tensor.slot
        if (name, encoded) not in self._added:
            own = Candidate(name=name, values=encoding.values(slot), format=tensor.type, encoded=encoded)
            self._added[name, encoded] = self._add(tensor.spec, own)
        return self._added[name, encoded]


def _encoded_weights(tasks: QuantizeTasks, variant: PlannedVariant) -> WeightsOf:
    encoding = VariantEncoding(tasks, variant, in_parallel=True)

    def weights(blocks: range | None) -> Weights:
        specs = tensors_of_range(tasks.draft.model, blocks)
        return encoding.weights(specs, [spec.name for spec in specs])

    return weights


def _add_allocations(
    tasks: QuantizeTasks, estimate: PlannedVariant, target: Target, costs: _Costs
) -> list[PlannedVariant]:
    """The few mixes whose estimated KL is least. Empty until their task has run."""
    draft, encoding = tasks.draft, VariantEncoding(tasks, estimate, in_parallel=True)
    planner = VariantPlanner(draft.inputs, draft.model, estimate.settings, estimate.tensor_map, None)
    estimates = [
        costs.add(name, encoding, planner.tensor(slot, Choice(kind, "")))
        for name, types in target.measured.items()
        for member in target.members(name)
        for slot in tasks.batch_starts(estimate.tensor_map, member)
        for kind in types
    ]
    output = Allocate(
        costs=tuple(estimates),
        sizes=target.options,
        floor=target.floor,
        budget=target.budget,
        slack=target.size // 101,
    )
    found = draft.result(draft.graph.add(output, Task(STAGE, estimate.name, needs.COPYING)), Allocations)
    return [with_measured_types(planner, estimate, types) for types in (found.types if found else ())]


def _best(tasks: QuantizeTasks, rivals: list[PlannedVariant], calibration: Tokens) -> PlannedVariant:
    """The one with the least real KL, on calibration windows that no Hessian or gradient saw."""
    if len(rivals) == 1:
        return rivals[0]
    draft = tasks.draft
    subjects = {
        f"{each.name}, allocation {n}": _encoded_weights(tasks, each) for n, each in enumerate(rivals, 1)
    }
    refs = add_evaluations(draft, some_windows(draft, calibration, _kept_aside), subjects).values()
    kls = [quality.kl_mean if quality else 0 for quality in (draft.result(ref, Quality) for ref in refs)]
    return rivals[kls.index(min(kls))]


def add_measured_mixes(tasks: QuantizeTasks, calibration: Mapping[Corpus, Tokens]) -> list[PlannedVariant]:
    """The plan's variants. One with a target size is an estimate until two phases of the draft have run."""
    variants, found = tasks.draft.plan.variants, {}
    costs_on = cache(lambda corpus: _Costs(tasks.draft, calibration[corpus]))
    tasks.draft.next_phase()
    for variant in variants:
        if variant.target and isinstance(variant.statistics, Corpus):
            tokens = calibration[variant.statistics]
            rivals = _add_allocations(tasks, variant, variant.target, costs_on(variant.statistics))
            found[variant.name] = rivals or [variant], tokens
    tasks.draft.next_phase()
    return [_best(tasks, *found[variant.name]) if variant.name in found else variant for variant in variants]
