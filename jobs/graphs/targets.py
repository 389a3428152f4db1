"""From a target size to the mix that measures best within it."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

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
from jobs.planner.variants import PlannedVariant, Target
from jobs.policy.rules import Choice
from quantfleet_kernels.formats import FORMATS
from workers.data.windows import evenly, held_out_windows, trained_windows
from workers.model.specs import Role, TensorSpec
from workers.stages.allocate import Allocate, Allocations
from workers.stages.costs import Candidates, EstimateBlockCosts, EstimateVocabularyCosts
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


def _add_costs(draft: Draft, back: _Backward, candidates: list[tuple[TensorSpec, Candidates]]) -> list[Ref]:
    model, graph, costs = draft.model, draft.graph, []
    shared = {"network": model.network, "device": draft.device}
    by_block: dict[int, list[Candidates]] = defaultdict(list)
    for spec, own in candidates:
        if spec.block is not None:
            by_block[spec.block].append(own)
            continue
        lookups = zip(back.tokens.shards, back.gradients[0], strict=True)
        end = EstimateVocabularyCosts(
            weights=draft.source_weights(model.around_blocks),
            candidates=own,
            lookups=tuple(lookups) if spec.role == Role.EMBEDDING else (),
            predictions=tuple(back.sampled) if spec == model.head else (),
            **shared,
        )
        costs.append(graph.add(end, Task(STAGE, own.name, needs.estimating_costs([spec], 0, draft.device))))
    for block, of_block in by_block.items():
        output = EstimateBlockCosts(
            block=block,
            weights=draft.source_weights(model.around_blocks + model.blocks[block]),
            inputs=back.forward.add_inputs_of(block),
            gradients=tuple(back.gradients[back.forward.range_of(block)]),
            candidates=tuple(of_block),
            **shared,
        )
        required = needs.estimating_costs(model.blocks[block], back.tokens.corpus.tokens, draft.device)
        costs.append(graph.add(output, Task(STAGE, f"block {block}", required)))
    return costs


def _encoded_weights(tasks: QuantizeTasks, variant: PlannedVariant) -> WeightsOf:
    encoding = VariantEncoding(tasks, variant, in_parallel=True)

    def weights(blocks: range | None) -> Weights:
        specs = tensors_of_range(tasks.draft.model, blocks)
        return encoding.weights(specs, [spec.name for spec in specs])

    return weights


def _add_allocations(
    tasks: QuantizeTasks, estimate: PlannedVariant, target: Target, calibration: Tokens
) -> list[PlannedVariant]:
    """The few mixes whose estimated KL is least. Empty until their task has run."""
    draft, encoding = tasks.draft, VariantEncoding(tasks, estimate, in_parallel=True)
    planner = VariantPlanner(draft.inputs, draft.model, estimate.settings, estimate.tensor_map, None)
    candidates = []
    for name, types in target.options.items():
        quantized = [kind for kind in types if not FORMATS[kind].is_float]
        for slot in estimate.tensor_map.stacks[name] if len(types) > 1 else ():
            encoded = {kind: encoding.add(planner.tensor(slot, Choice(kind, ""))) for kind in quantized}
            values = encoding.values(slot)
            index = tasks.places[slot.spec.name][1]
            candidates.append((slot.spec, Candidates(name=name, values=values, index=index, encoded=encoded)))
    costs = _add_costs(
        draft, _add_backward(draft, some_windows(draft, calibration, _for_gradients)), candidates
    )
    output = Allocate(
        costs=tuple(costs),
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
    tasks.draft.next_phase()
    for variant in variants:
        if variant.target and isinstance(variant.statistics, Corpus):
            tokens = calibration[variant.statistics]
            rivals = _add_allocations(tasks, variant, variant.target, tokens)
            found[variant.name] = rivals or [variant], tokens
    tasks.draft.next_phase()
    return [_best(tasks, *found[variant.name]) if variant.name in found else variant for variant in variants]
