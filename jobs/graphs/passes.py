"""The collect and evaluate stages of a graph: shards of tokens through ranges of blocks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cluster.blobs import Blob
from cluster.graph import Graph, Task
from cluster.outputs import Ref
from jobs.graphs import needs
from jobs.graphs.draft import Draft, WeightsOf
from jobs.graphs.ranges import locality
from jobs.graphs.tokens import Tokens
from workers.stages.collect import Collect, MergeShards
from workers.stages.evaluate import Predict, Score, Summarize
from workers.stages.passes import Pass


def _shard_windows(draft: Draft, tokens: Tokens) -> int:
    """Long windows are often fewer than fill a shard."""
    return min(draft.recipe.shard_windows, tokens.corpus.count)


def _add_passes(
    draft: Draft, kind: type[Pass], tokens: Tokens, subject: str, weights_of: WeightsOf, **more: Any
) -> list[list[Ref]]:
    """Returns the outputs by range, then by shard."""
    model = draft.model
    starts: Sequence[Blob | Ref] = tokens.shards
    by_range, text = [], tokens.label
    for blocks in draft.ranges:
        weights = weights_of(blocks)
        place = locality(subject, blocks)
        required = draft.forward_needs(blocks, _shard_windows(draft, tokens), tokens.corpus.width)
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
            task = Task(kind.stage, f"{place}, shard {index + 1} of {text}", required, locality=place)
            refs.append(draft.graph.add(output, task))
        by_range.append(refs)
        starts = refs
    return by_range


@dataclass(frozen=True)
class Statistics:
    """The head, which is in no block, is measured with the last range."""

    graph: Graph
    shards: tuple[Blob, ...]
    ranges: list[range]
    passes: list[list[Ref]]  # By range, then by shard.
    merged: list[Ref]  # A Merged for each range.
    stride: int  # Of the blocks whose inputs are kept.
    keeps_ends: bool  # Whether those of the first block and the head are too.
    _inputs: dict[int, tuple[Ref, ...]] = field(default_factory=dict)

    def range_of(self, block: int | None) -> int:
        return next((index for index, blocks in enumerate(self.ranges) if block in blocks), -1)

    def sums_of(self, block: int | None) -> Ref:
        return self.merged[self.range_of(block)]

    def add_inputs_of(self, block: int | None) -> tuple[Ref, ...]:
        """Ask the passes through a block to keep its inputs too. Returns a BlockInputs for each shard."""
        if (index := self.range_of(block) % len(self.ranges)) not in self._inputs:
            blocks, is_last = self.ranges[index], index == len(self.ranges) - 1
            keeps = [number for number in blocks[:: self.stride] if number or self.keeps_ends]
            keeps += [blocks.stop] if is_last and self.keeps_ends else []
            nodes = (self.graph.nodes[ref.key] for ref in self.passes[index])
            self._inputs[index] = tuple(
                self.graph.add(Collect(**node.output.fields() | {"keeps": keeps}), node.task)
                for node in nodes
            )
        return self._inputs[index]


def add_statistics(draft: Draft, tokens: Tokens, *, for_gradients: bool = False) -> Statistics:
    ranges, merged = draft.ranges, []
    passes = _add_passes(draft, Collect, tokens, "source", draft.source_range)
    for blocks, shards in zip(ranges, passes, strict=True):
        task = Task(
            "collect", f"sums of blocks {blocks.start}-{blocks.stop - 1} over {tokens.label}", needs.SMALL
        )
        merged.append(draft.graph.add(MergeShards(shards=tuple(shards)), task))
    stride = 1 if for_gradients else draft.input_stride
    return Statistics(draft.graph, tuple(tokens.shards), ranges, passes, merged, stride, for_gradients)


def add_whole_pass(draft: Draft, tokens: Tokens, subject: str, weights_of: WeightsOf) -> Ref:
    """The last hidden states at every position of one shard."""
    return _add_passes(draft, Predict, tokens, subject, weights_of, every_position=True)[-1][0]


def add_evaluations(draft: Draft, tokens: Tokens, subjects: Mapping[str, WeightsOf]) -> dict[str, Ref]:
    """Returns a Quality for each subject. All are compared with one pass through the source."""
    model, qualities, text = draft.model, {}, tokens.label
    reference = _add_passes(draft, Predict, tokens, "source", draft.source_range)[-1]
    required = needs.scoring(model, _shard_windows(draft, tokens), tokens.corpus.width, draft.device)
    source = {"network": model.network, "weights": draft.source_range(None)}
    for name, weights_of in subjects.items():
        candidate, scores = _add_passes(draft, Predict, tokens, f"variant {name}", weights_of)[-1], []
        weights = weights_of(None)
        for index, shard in enumerate(tokens.shards):
            both = {"reference": reference[index], "candidate": candidate[index]}
            output = Score(tokens=shard, candidate_weights=weights, device=draft.device, **source, **both)
            label = f"variant {name}, logits of shard {index + 1} of {text}"
            scores.append(draft.graph.add(output, Task("evaluate", label, required, locality=f"{name} head")))
        summary = Task("evaluate", f"variant {name}, summary of {text}", needs.SMALL)
        qualities[name] = draft.graph.add(Summarize(scores=tuple(scores)), summary)
    return qualities
