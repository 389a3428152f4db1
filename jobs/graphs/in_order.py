"""The best effort's chain: each matrix is solved for the inputs that those encoded before it really give."""

from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import NamedTuple

from cluster.blobs import Blob
from cluster.graph import Task
from cluster.outputs import Ref
from jobs.graphs import needs
from jobs.graphs.draft import Draft
from jobs.graphs.ranges import tensors_of_range
from jobs.graphs.units import QuantizeTasks
from jobs.planner.corpus import Corpus
from workers.model.specs import Role, TensorSpec, input_groups
from workers.stages.advance import Advance
from workers.statistics.replay import Replay
from workers.weights import Weights

# From some tensors, and the names of those among them to read as they were encoded.
MixedWeights = Callable[[Sequence[TensorSpec], Collection[str]], Weights]


class Turn(NamedTuple):
    """The matrices of a block that read one input."""

    task: Task
    replay: Replay
    reference: Replay
    writer: str | None  # The name of one that may take up the residual stream's drift too.
    follows_writer: bool  # It is the turn of the block's first such matrix, or a later one.


class _Stream:
    """Each shard's states as they enter each block."""

    def __init__(
        self, draft: Draft, corpus: Corpus, shards: Sequence[Blob], subject: str, weights: MixedWeights
    ) -> None:
        self._draft, self._width, self._subject, self._weights = draft, corpus.width, subject, weights
        self._entering: list[tuple[Blob | Ref, ...]] = [tuple(shards)]

    def _advance(self, block: int) -> tuple[Ref, ...]:
        draft, blocks = self._draft, range(block, block + 1)
        specs, place = tensors_of_range(draft.model, blocks), f"{self._subject}, through block {block}"
        weights = self._weights(specs, {spec.name for spec in specs})
        shared = {"network": draft.model.network, "weights": weights, "device": draft.device}
        required = draft.forward_needs(blocks, draft.recipe.shard_windows, self._width)
        return tuple(
            draft.graph.add(
                Advance(first_block=block, end_block=block + 1, start=start, **shared),
                Task("quantize", f"{place}, shard {number}", required, place),
            )
            for number, start in enumerate(self._entering[block], 1)
        )

    def replay(self, block: int, specs: Sequence[TensorSpec], encoded: Collection[str]) -> Replay:
        while len(self._entering) <= block:
            self._entering.append(self._advance(len(self._entering) - 1))
        network, weights = self._draft.model.network, self._weights(specs, encoded)
        return Replay(
            network=network, first_block=block, block=block, weights=weights, shards=self._entering[block]
        )


class InOrder:
    """Experts take no turn: the two streams send them different tokens. They are solved in parallel."""

    def __init__(self, tasks: QuantizeTasks, corpus: Corpus, variant: str, weights: MixedWeights) -> None:
        self._draft, self._variant = (draft := tasks.draft), variant
        shards = tasks.statistics[corpus].shards
        source = f"source for text {shards[0].sha256[:8]}"
        self._source = _Stream(draft, corpus, shards, source, lambda specs, _: draft.source_weights(specs))
        self._quantized = _Stream(draft, corpus, shards, f"variant {variant}", weights)
        self._turn = cache(self._make_turn)

    def turn(self, spec: TensorSpec) -> Turn | None:
        return None if spec.block is None or spec.expert is not None else self._turn(spec.block, spec.input)

    def _make_turn(self, block: int, read: str) -> Turn:
        model = self._draft.model
        reads_experts = block in model.description.blocks_that_read_experts
        specs = [
            s for s in tensors_of_range(model, range(block, block + 1)) if reads_experts or s.expert is None
        ]
        by_use = (spec for spec in model.description.by_block[block] if spec.expert is None)
        groups = input_groups(by_use)
        number = next((n for n, group in enumerate(groups) if group[0].input == read), 0)
        earlier = {group[0].input for group in groups[:number]}
        encoded = {
            s.name for s in specs if s.role != Role.MATRIX or s.expert is not None or s.input in earlier
        }
        writers = [
            spec for group in groups[1:] for spec in group if spec.shape[0] == model.description.state_width
        ]
        has_experts = any(spec.expert is not None for spec in model.description.by_block[block])
        ends_block = not has_experts and groups[-1:] == [writers[-1:]] and writers[-1].input == read
        # The first, such as attention's output, takes up what the block was handed. The last takes the rest.
        writer = writers[-1:] if ends_block else writers[:1] if block else []
        own = [spec for spec in specs if spec.input == read]
        required = needs.encoding_in_order(own, self._draft.device, specs)
        return Turn(
            Task("quantize", f"variant {self._variant}, {read}", required, f"block {block} in order"),
            self._quantized.replay(block, specs, encoded),
            self._source.replay(block + 1, [], ()) if ends_block else self._source.replay(block, specs, ()),
            writer[0].name if writer else None,
            any(spec.input == read or spec.input in earlier for spec in writers),
        )
