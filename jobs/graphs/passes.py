"""The collect and evaluate stages of a graph: shards of tokens through ranges of blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from cluster.blobs import Blob
from cluster.graph import Graph, Task
from cluster.outputs import Ref
from jobs.graphs import needs
from jobs.graphs.draft import Draft
from jobs.graphs.tokens import Tokens
from jobs.planner.model import Model
from workers.architectures.specs import TensorSpec
from workers.stages.collect import Collect, MergeShards
from workers.stages.evaluate import Predict, Score, Summarize
from workers.stages.passes import Pass
from workers.weights import Weights

# Longer ranges store fewer hidden states. Shorter ones lose less to a crash, and fit a node's cache.
_RANGE_BLOCKS = 8
_RANGE_PARAMETERS = 2 * 10**9

WeightsOf = Callable[[list[TensorSpec]], Weights]


def block_ranges(model: Model) -> list[range]:
    blocks = model.architecture.block_count
    longest = _RANGE_PARAMETERS // needs.parameters(model.architecture.tensors_of_block(0))
    count = -(-blocks // max(1, min(_RANGE_BLOCKS, longest)))
    return [range(blocks * index // count, blocks * (index + 1) // count) for index in range(count)]


def locality(subject: str, blocks: range) -> str:
    return f"{subject}, blocks {blocks.start}-{blocks.stop - 1}"


def tensors_of_range(model: Model, blocks: range) -> list[TensorSpec]:
    architecture = model.architecture
    return [
        *(architecture.input_tensors() if blocks.start == 0 else []),
        *(spec for block in blocks for spec in architecture.tensors_of_block(block)),
        *(architecture.final_norm_tensors() if blocks.stop == architecture.block_count else []),
    ]


def _add_passes(
    draft: Draft, kind: type[Pass], tokens: Tokens, subject: str, weights_of: WeightsOf, **more: Any
) -> list[list[Ref]]:
    """Returns the outputs by range, then by shard."""
    model = draft.model
    required = needs.forward_pass(model, draft.recipe.shard_windows, tokens.corpus.width, draft.device)
    starts: Sequence[Blob | Ref] = tokens.shards
    by_range = []
    for blocks in block_ranges(model):
        weights = weights_of(tensors_of_range(model, blocks))
        place = locality(subject, blocks)
        refs = []
        for index, start in enumerate(starts):
            output = kind(
                architecture=model.architecture,
                weights=weights,
                first_block=blocks.start,
                end_block=blocks.stop,
                start=start,
                device=draft.device,
                **more,
            )
            task = Task(kind.stage, f"{place}, shard {index + 1} of {tokens.label}", required, locality=place)
            refs.append(draft.graph.add(output, task))
        by_range.append(refs)
        starts = refs
    return by_range


@dataclass(frozen=True)
class Statistics:
    """The head, which is in no block, is measured with the last range."""

    graph: Graph
    ranges: list[range]
    passes: list[list[Ref]]  # By range, then by shard.
    merged: list[Ref]  # A StoredImatrix for each range.
    _inputs: dict[int, tuple[Ref, ...]] = field(default_factory=dict)

    def range_of(self, block: int | None) -> int:
        return next((index for index, blocks in enumerate(self.ranges) if block in blocks), -1)

    def imatrix_of(self, block: int | None) -> Ref:
        return self.merged[self.range_of(block)]

    def add_inputs_of(self, block: int | None) -> tuple[Ref, ...]:
        """Ask the passes through a block to keep its inputs too. Returns a BlockInputs for each shard."""
        if (index := self.range_of(block) % len(self.ranges)) not in self._inputs:
            nodes = (self.graph.nodes[ref.key] for ref in self.passes[index])
            self._inputs[index] = tuple(
                self.graph.add(Collect(**node.output.fields() | {"keeps": "inputs"}), node.task)
                for node in nodes
            )
        return self._inputs[index]


def add_statistics(draft: Draft, tokens: Tokens) -> Statistics:
    ranges, merged = block_ranges(draft.model), []
    passes = _add_passes(draft, Collect, tokens, "source", draft.source_weights)
    for blocks, shards in zip(ranges, passes, strict=True):
        task = Task(
            "collect", f"sums of blocks {blocks.start}-{blocks.stop - 1} over {tokens.label}", needs.SMALL
        )
        merged.append(draft.graph.add(MergeShards(shards=tuple(shards)), task))
    return Statistics(draft.graph, ranges, passes, merged)


def add_reference(draft: Draft, tokens: Tokens) -> list[Ref]:
    """The source's last hidden states for each shard, which all variants are compared with."""
    return _add_passes(draft, Predict, tokens, "source", draft.source_weights)[-1]


def add_whole_pass(draft: Draft, tokens: Tokens, subject: str, weights_of: WeightsOf) -> Ref:
    """The last hidden states at every position of one shard."""
    return _add_passes(draft, Predict, tokens, subject, weights_of, every_position=True)[-1][0]


def add_evaluation(
    draft: Draft, tokens: Tokens, reference: list[Ref], name: str, weights_of: WeightsOf
) -> Ref:
    """Returns a Quality."""
    model, weights = draft.model, weights_of([draft.model.architecture.head])
    candidate = _add_passes(draft, Predict, tokens, f"variant {name}", weights_of)[-1]
    required = needs.scoring(model, draft.recipe.shard_windows, tokens.corpus.width, draft.device)
    scores = []
    for index, shard in enumerate(tokens.shards):
        output = Score(
            architecture=model.architecture,
            tokens=shard,
            reference=reference[index],
            reference_weights=draft.source_weights([model.architecture.head]),
            candidate=candidate[index],
            candidate_weights=weights,
            device=draft.device,
        )
        task = Task(
            "evaluate", f"variant {name}, logits of shard {index + 1}", required, locality=f"{name} head"
        )
        scores.append(draft.graph.add(output, task))
    return draft.graph.add(
        Summarize(scores=tuple(scores)), Task("evaluate", f"variant {name}, summary", needs.SMALL)
    )
