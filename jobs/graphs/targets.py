"""The weigh stage of a graph: from a target size to the mix that measures best within it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from cluster.graph import Task
from cluster.outputs import Ref
from jobs.graphs import needs
from jobs.graphs.draft import Draft
from jobs.graphs.encodings import Encoders, Encodings
from jobs.graphs.passes import (
    Statistics,
    WeightsOf,
    add_evaluation,
    add_reference,
    add_statistics,
    locality,
    tensors_of_range,
)
from jobs.graphs.tokens import Tokens, some_windows
from jobs.planner.methods import Methods
from jobs.planner.target import with_types
from jobs.planner.variants import PlannedVariant, Target
from jobs.policy.rules import Choice
from quantfleet_kernels.formats import FORMATS
from workers.architectures.specs import Role, TensorSpec
from workers.data.windows import held_out_windows
from workers.stages.allocate import Allocate, Allocations
from workers.stages.evaluate import Quality
from workers.stages.gradients import PassBack, SampleLabels
from workers.stages.weigh import Candidates, WeighBlock, WeighEnd
from workers.weights import EncodedWeights

_WEIGHED_WINDOWS = 8
_KEPT_ASIDE_WINDOWS = 8


def _evenly(numbers: Sequence[int], count: int) -> list[int]:
    count = min(count, len(numbers))
    return [numbers[index * len(numbers) // count] for index in range(count)]


def _weighed(count: int) -> list[int]:
    return _evenly(
        [number for number in range(count) if number not in held_out_windows(count)], _WEIGHED_WINDOWS
    )


def _kept_aside(count: int) -> list[int]:
    return _evenly(held_out_windows(count) or [0], _KEPT_ASIDE_WINDOWS)


@dataclass(frozen=True)
class _Backward:
    tokens: Tokens
    forward: Statistics
    sampled: list[Ref]  # By shard.
    gradients: list[list[Ref]]  # By range, then by shard.


def _add_backward(draft: Draft, tokens: Tokens) -> _Backward:
    model, forward = draft.model, add_statistics(draft, tokens)
    shared = {"architecture": model.architecture, "device": draft.device}
    sizes = model, draft.recipe.shard_windows, tokens.corpus.width, draft.device
    sampled = [
        draft.graph.add(
            SampleLabels(
                weights=draft.source_weights([model.architecture.head]), inputs=inputs, seed=index, **shared
            ),
            Task("weigh", f"labels for shard {index + 1} of {tokens.label}", needs.scoring(*sizes)),
        )
        for index, inputs in enumerate(forward.add_inputs_of(None))
    ]
    by_range = [sampled]
    for blocks in reversed(forward.ranges):
        weights, place = draft.source_weights(tensors_of_range(model, blocks)), locality("source", blocks)
        ends = {"first_block": blocks.start, "end_block": blocks.stop}
        by_range.append(
            [
                draft.graph.add(
                    PassBack(weights=weights, inputs=inputs, above=above, **ends, **shared),
                    Task(
                        "weigh",
                        f"{place}, shard {index + 1} of {tokens.label}",
                        needs.forward_pass(*sizes),
                        place,
                    ),
                )
                for index, (inputs, above) in enumerate(
                    zip(forward.add_inputs_of(blocks.start), by_range[-1], strict=True)
                )
            ]
        )
    return _Backward(tokens, forward, sampled, by_range[:0:-1])


def _add_costs(draft: Draft, back: _Backward, candidates: dict[TensorSpec, Candidates]) -> list[Ref]:
    architecture, graph, costs = draft.model.architecture, draft.graph, []
    by_block: dict[int, dict[str, Candidates]] = defaultdict(dict)
    for spec, own in candidates.items():
        if spec.block is not None:
            by_block[spec.block][spec.name] = own
            continue
        lookups = zip(back.tokens.shards, back.gradients[0], strict=True)
        predictions = zip(back.forward.add_inputs_of(None), back.sampled, strict=True)
        end = WeighEnd(
            gguf=spec.gguf,
            candidates=own,
            lookups=tuple(lookups) if spec.role == Role.EMBEDDING else (),
            predictions=tuple(predictions) if spec == architecture.head else (),
            device=draft.device,
        )
        costs.append(graph.add(end, Task("weigh", spec.gguf, needs.weighing([spec], 0, draft.device))))
    for block, of_block in by_block.items():
        specs = architecture.tensors_of_block(block)
        output = WeighBlock(
            architecture=architecture,
            block=block,
            weights=draft.source_weights(specs),
            inputs=back.forward.add_inputs_of(block),
            gradients=tuple(back.gradients[back.forward.range_of(block)]),
            candidates=of_block,
            device=draft.device,
        )
        required = needs.weighing(specs, back.tokens.corpus.tokens, draft.device)
        costs.append(graph.add(output, Task("weigh", f"block {block}", required)))
    return costs


def _encoded_weights(shared: Encoders, variant: PlannedVariant) -> WeightsOf:
    encodings = Encodings(shared, variant)
    refs = {tensor.spec.name: encodings.add(tensor) for tensor in variant.tensors}
    scales = {tensor.spec.name: encodings.tensor_scale(tensor) for tensor in variant.tensors}

    def of(specs: list[TensorSpec]) -> EncodedWeights:
        names = [spec.name for spec in specs]
        return EncodedWeights(tensors={n: refs[n] for n in names}, scales={n: scales[n] for n in names})

    return of


class Fitting:
    """Its steps are phases of the draft: each needs the results of the one before."""

    def __init__(
        self, shared: Encoders, estimate: PlannedVariant, target: Target, calibration: Tokens
    ) -> None:
        self._shared, self._draft, self._estimate, self._calibration = (
            shared,
            shared.draft,
            estimate,
            calibration,
        )
        draft, encodings = shared.draft, Encodings(shared, estimate)
        self._methods = Methods(draft.model, estimate.settings, None)
        candidates = {
            spec: Candidates(
                values=encodings.values(spec),
                encoded={
                    kind: encodings.add(self._methods.plan(spec, spec.in_gguf, Choice(kind, "")))
                    for kind in types
                    if not FORMATS[kind].is_float
                },
            )
            for name, types in target.options.items()
            for spec in draft.model.stacks[name]
            if len(types) > 1
        }
        costs = _add_costs(
            draft, _add_backward(draft, some_windows(draft, calibration, _weighed)), candidates
        )
        output = Allocate(
            costs=tuple(costs),
            sizes=target.options,
            floor=target.floor,
            budget=target.budget,
            slack=target.size // 101,
        )
        self._found = draft.result(
            draft.graph.add(output, Task("weigh", estimate.name, needs.COPYING)), Allocations
        )

    def choose(self) -> PlannedVariant:
        """The allocation with the least real KL, on calibration windows that no Hessian or gradient saw."""
        draft = self._draft
        if self._found is None:
            return self._estimate
        rivals = [
            with_types(draft.inputs.request, self._methods, self._estimate, each)
            for each in self._found.types
        ]
        if len(rivals) == 1:
            return rivals[0]
        tokens = some_windows(draft, self._calibration, _kept_aside)
        reference, qualities = add_reference(draft, tokens), []
        for number, rival in enumerate(rivals, 1):
            weights = _encoded_weights(self._shared, rival)
            ref = add_evaluation(draft, tokens, reference, f"{rival.name}, allocation {number}", weights)
            qualities.append(draft.result(ref, Quality))
        kls = [quality.kl_mean if quality else 0 for quality in qualities]
        return rivals[kls.index(min(kls))]
