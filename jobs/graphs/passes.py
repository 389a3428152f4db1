"""The collect and evaluate stages of a graph: shards of tokens through ranges of blocks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cluster.blobs import Blob
from cluster.graph import Graph, Task
from cluster.outputs import Ref
from jobs.graphs import needs
from jobs.graphs.draft import Draft, WeightsOf
from jobs.graphs.tokens import Tokens
from workers.model.model import Model
from workers.model.specs import Role, TensorSpec, parameters
from workers.stages.collect import Collect, MergeShards
from workers.stages.evaluate import Predict, Score, Summarize
from workers.stages.passes import Pass

# Longer ranges store fewer hidden states. Shorter ones lose less to a crash, and fit a node's cache.
_RANGE_BLOCKS = 8
_RANGE_PARAMETERS = 2 * 10**9


def block_ranges(model: Model) -> list[range]:
    blocks = model.network.block_count
    longest = _RANGE_PARAMETERS // max(parameters(model.blocks[block]) for block in range(blocks))
    count = -(-blocks // max(1, min(_RANGE_BLOCKS, longest)))
    return [range(blocks * index // count, blocks * (index + 1) // count) for index in range(count)]


def locality(subject: str, blocks: range) -> str:
    return f"{subject}, blocks {blocks.start}-{blocks.stop - 1}"


def tensors_of_range(model: Model, blocks: range) -> list[TensorSpec]:
    tables = [spec for spec in model.blocks[None] if spec.role == Role.EMBEDDING and blocks.start == 0]
    return [*tables, *model.around_blocks, *(spec for block in blocks for spec in model.blocks[block])]


def _add_passes(
    draft: Draft, kind: type[Pass], tokens: Tokens, subject: str, weights_of: WeightsOf, **more: Any
) -> list[list[Ref]]:
    """Returns the outputs by range, then by shard."""
    model = draft.model
    starts: Sequence[Blob | Ref] = tokens.shards
    by_range = []
    for blocks in block_ranges(model):
        weights = weights_of(tensors_of_range(model, blocks))
        place = locality(subject, blocks)
        required = needs.forward_pass(
            model, blocks, draft.recipe.shard_windows, tokens.corpus.width, draft.device
        )
        refs = []
        for index, start in enumerate(starts):
            output = kind(
                network=model.network,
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
    merged: list[Ref]  # A Merged for each range.
    _inputs: dict[int, tuple[Ref, ...]] = field(default_factory=dict)

    def range_of(self, block: int | None) -> int:
        return next((index for index, blocks in enumerate(self.ranges) if block in blocks), -1)

    def sums_of(self, block: int | None) -> Ref:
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


def add_whole_pass(draft: Draft, tokens: Tokens, subject: str, weights_of: WeightsOf) -> Ref:
    """The last hidden states at every position of one shard."""
    return _add_passes(draft, Predict, tokens, subject, weights_of, every_position=True)[-1][0]


def add_evaluations(draft: Draft, tokens: Tokens, subjects: Mapping[str, WeightsOf]) -> dict[str, Ref]:
    """Returns a Quality for each subject. All are compared with one pass through the source."""
    model, qualities = draft.model, {}
    reference = _add_passes(draft, Predict, tokens, "source", draft.source_weights)[-1]
    required = needs.scoring(model, draft.recipe.shard_windows, tokens.corpus.width, draft.device)
    source = {"network": model.network, "weights": draft.source_weights(model.around_head)}
    for name, weights_of in subjects.items():
        candidate, scores = _add_passes(draft, Predict, tokens, f"variant {name}", weights_of)[-1], []
        weights = weights_of(model.around_head)
        for index, shard in enumerate(tokens.shards):
            both = {"reference": reference[index], "candidate": candidate[index]}
            output = Score(tokens=shard, candidate_weights=weights, device=draft.device, **source, **both)
            label = f"variant {name}, logits of shard {index + 1}"
            scores.append(draft.graph.add(output, Task("evaluate", label, required, locality=f"{name} head")))
        summary = Task("evaluate", f"variant {name}, summary", needs.SMALL)
        qualities[name] = draft.graph.add(Summarize(scores=tuple(scores)), summary)
    return qualities
