"""How much each task computes, reads and stores, from the shapes in its outputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, singledispatchmethod

from cluster.blobs import Blob
from cluster.outputs import Output, Ref
from cluster.packs import PACK_BYTES
from cluster.store.base import CHUNK_BYTES, REMOTE_STREAMS
from jobs.estimates import rates
from jobs.graphs.job import JobGraph
from jobs.planner.model import model_tokens
from quantfleet_kernels.formats import ALL_FORMATS
from workers.data.windows import probed_windows
from workers.model.specs import Role, parameters
from workers.runtimes.llama_tools import logits_bytes
from workers.stages.advance import Advance
from workers.stages.collect import Collect, MergeShards
from workers.stages.convert import Convert
from workers.stages.costs import EstimateBlockCosts, EstimateVocabularyCosts
from workers.stages.dequantize import Dequantize
from workers.stages.evaluate import Score
from workers.stages.export import Export
from workers.stages.export_projector import ExportProjector
from workers.stages.gradients import PassBack, SampleLabels
from workers.stages.ingest import FromOutside
from workers.stages.llama_evaluate import CompareLogits, SaveLogits
from workers.stages.llama_imatrix import CollectInLlamaCpp
from workers.stages.llama_text import WriteInLlamaCpp
from workers.stages.merge import MergeAdapter
from workers.stages.passes import Pass
from workers.stages.publish import PlaceFile
from workers.stages.quantize import Encode
from workers.stages.smooth import SearchScales
from workers.stages.structure import CheckStructure
from workers.stages.verify import InRuntime, ServeInVllm, TryInLlamaCpp
from workers.stages.write_text import WriteText
from workers.statistics.replay import Replay
from workers.tensors import stored_bytes

_RECORD_BYTES = 1000
_REPLY_TOKENS = 300  # In all of a runtime's replies and their prompts.
_SCRIPT_START_SECONDS = 10
_PICTURE_CPU_SECONDS = 60
_PART_OF_A_TURN = 0.3  # A replay for one input stops there. This much of a block is run, on average.
_AWQ_ROWS = 256 * 10  # Rows that the search for one matrix's scales encodes, over all its trials.


@dataclass
class Work:
    cpu_seconds: float = 0  # They spread over the task's CPUs.
    device_seconds: float = 0  # On its GPU, or on one CPU.
    idle_seconds: float = rates.TASK_SECONDS
    reads: dict[object, float] = field(default_factory=dict)  # Bytes that a node's cache may hold already.
    moved: float = 0  # Other bytes that are read.
    stored: float = 0
    objects: int = 0

    def store(self, size: float, objects: int = 1) -> None:
        self.stored += size
        self.objects += objects
        self.cpu_seconds += size / rates.COPIED_BYTES

    def read(self, what: object, size: float, weights: float = 0) -> None:
        if what not in self.reads:
            self.reads[what] = size
            self.cpu_seconds += size / rates.COPIED_BYTES + weights / rates.DECODED_WEIGHTS

    def seconds(self, cpus: float, *, fetched: float | None, gpu_sharers: float = 1) -> float:
        """`fetched` is how much of `reads` must cross the network. It is None if the store is a folder."""
        computing = self.idle_seconds + self.cpu_seconds / cpus + self.device_seconds * gpu_sharers
        if fetched is None:
            return computing
        traffic = fetched + self.moved + self.stored
        # Each object is asked for and then written. Large ones go in parts, side by side.
        requests = 2 * self.objects + len(self.reads) * bool(fetched) + traffic / CHUNK_BYTES / REMOTE_STREAMS
        return computing + traffic / rates.NETWORK_BYTES + requests * rates.REQUEST_SECONDS


class Costs:
    """The work of any batch of a graph's outputs."""

    def __init__(self, built: JobGraph) -> None:
        self._draft, self._model, self._nodes = built.draft, built.draft.model, built.draft.graph.nodes
        self._device = rates.DEVICES[built.draft.device]
        self._variants = {
            ref.key: each.variant for each in built.exports.values() for ref in each.files.values()
        }
        texts = [*built.calibration.values(), *built.evaluations]
        self._windows: dict[Blob | None, int] = {
            shard: tokens.corpus.width for tokens in texts for shard in tokens.shards
        }
        self._sizes, self._shard = cache(self._count_sizes), cache(self._find_shard)

    def of(self, batch: Sequence[Output]) -> Work:
        work = Work()
        for output in batch:
            work.store(_RECORD_BYTES * output.cached, output.cached)
            self._add(output, work)
        return work

    def _find_shard(self, start: Blob | Ref) -> Blob | None:
        """The one that a pass, or anything that follows from one, began with."""
        if isinstance(start, Blob):
            return start
        output = self._nodes[start.key].output
        return self._shard(output.start) if isinstance(output, Pass) else None

    def _tokens(self, start: Blob | Ref) -> int:
        return shard.size // 4 if (shard := self._shard(start)) else 0

    def _count_sizes(self, block: int) -> tuple[float, float, int, int]:
        """A block's weights, those that one token meets, its matrices, and their columns."""
        specs, share = self._model.blocks[block], self._model.active_experts / self._model.experts
        routed = parameters(spec for spec in specs if spec.expert is not None)
        matrices = [spec for spec in specs if spec.role == Role.MATRIX]
        held = parameters(specs)
        return held, held - routed * (1 - share), len(matrices), sum(spec.shape[-1] for spec in matrices)

    def _forward(
        self, blocks: range, tokens: int, work: Work, times: float = 1, shard: Blob | None = None
    ) -> None:
        window = self._windows.get(shard, self._draft.recipe.window_tokens)
        width, window = self._model.description.state_width, min(window, max(tokens, 1))
        for _, active, matrices, _ in map(self._sizes, blocks):
            flops = tokens * (2 * active + 4 * window * width)
            calls = tokens / window * (20 + 2 * matrices)
            work.device_seconds += times * (flops / self._device.flops + calls / self._device.layer_calls)

    def _read_blocks(self, blocks: range, work: Work, files: Sequence[Ref] = ()) -> None:
        variant = self._variants.get(files[0].key) if files else None
        each = variant.size / self._model.parameters if variant else 2
        for block in blocks:
            held = self._sizes(block)[0]
            work.read((variant and variant.name, block), each * held, held * (self._draft.device == "cpu"))

    def _head(self, tokens: float, work: Work, times: float) -> None:
        vocabulary, width = self._model.description.specs[self._model.network.head_weight].shape
        work.read("head", 2 * vocabulary * width, times * vocabulary * width)
        # What follows the product costs about as much as 300 more columns would.
        work.device_seconds += times * tokens * vocabulary * 2 * (width + 300) / self._device.flops

    def _state_bytes(self, tokens: int) -> int:
        return 4 * tokens * self._model.description.state_width

    @singledispatchmethod
    def _add(self, output: Output, work: Work) -> None:
        work.idle_seconds += 0.1

    @_add.register
    def _(self, output: FromOutside, work: Work) -> None:
        work.moved += output.file.size
        work.cpu_seconds += output.file.size / rates.COPIED_BYTES
        work.store(output.file.size, math.ceil(output.file.size / PACK_BYTES))

    @_add.register
    def _(self, output: Dequantize, work: Work) -> None:
        weights = sum(map(math.prod, output.shapes.values()))
        work.read(output.key, weights, weights)
        work.store(4 * weights, math.ceil(4 * weights / PACK_BYTES))

    @_add.register
    def _(self, output: MergeAdapter, work: Work) -> None:
        size = sum(stored_bytes(each.type, each.parts["start"].shape) for each in output.tensors.values())
        work.read(output.key, size, size)
        work.store(size, math.ceil(size / PACK_BYTES))

    @_add.register
    def _(self, output: WriteText, work: Work) -> None:
        blocks, rows = range(output.network.block_count), len(output.prompts)
        self._read_blocks(blocks, work)
        head = parameters(self._model.around_head)
        for held, active, matrices, _ in [*map(self._sizes, blocks), (head, head, 1, 0)]:
            touched = min(1, rows * active / held)
            reading = touched * held * (4 if output.device == "cpu" else 2) / self._device.memory_bytes
            calls = (10 + touched * matrices) / self._device.layer_calls
            work.device_seconds += output.width * (reading + 2 * rows * active / self._device.flops + calls)

    @_add.register
    def _(self, output: Pass, work: Work) -> None:
        tokens = self._tokens(output.start)
        states = self._state_bytes(tokens)
        if (output.first_block, output.start) not in work.reads:  # One pass makes all of a task's outputs.
            work.read((output.first_block, output.start), states)
            self._read_blocks(output.blocks, work, output.weights.files)
            self._forward(output.blocks, tokens, work, shard=self._shard(output.start))
        if not isinstance(output, Collect):
            work.store(states / 2 if output.is_last or isinstance(output, Advance) else states)
        elif output.keeps is None:
            work.store(8 * sum(self._sizes(block)[3] for block in output.blocks))
            work.store(states / 2 * (not output.is_last))
        else:
            kept = sum(block != output.first_block or block == 0 for block in output.keeps)
            work.store(kept * states / 2, kept)

    @_add.register
    def _(self, output: MergeShards, work: Work) -> None:
        first = self._nodes[output.shards[0].key].output
        size = 8 * sum(self._sizes(block)[3] for block in first.blocks) if isinstance(first, Pass) else 0
        work.read(output.key, size * len(output.shards))
        work.store(size * (len(output.shards) > 1))

    @_add.register
    def _(self, output: Score, work: Work) -> None:
        self._head(self._tokens(output.tokens) / 2, work, times=2)
        work.store(_RECORD_BYTES)

    def _replay(self, replay: Replay, work: Work, part: float = 1) -> int:
        """Returns the number of tokens. `part` is how much of the blocks it runs."""
        tokens = sum(map(self._tokens, replay.shards))
        if replay not in work.reads:
            work.read(replay, self._state_bytes(tokens) / 2)
            blocks = range(replay.first_block, min(replay.block + 1, replay.network.block_count))
            held = sum(
                math.prod(each.shape) for each in replay.weights.tensors.values() if each.block is not None
            )
            share = held / max(sum(self._sizes(block)[0] for block in blocks), 1)
            work.read((replay, "weights"), 2 * held, held * (self._draft.device == "cpu"))
            self._forward(blocks, tokens, work, times=part * max(share, 0.3))
        return tokens

    def _search_seconds(self, weights: float, type_name: str, device: rates.Device) -> float:
        slowness = 6 if ALL_FORMATS[type_name].codebook else 4 if type_name.startswith("IQ") else 1
        return weights / device.searched_weights * slowness

    @_add.register
    def _(self, output: Encode, work: Work) -> None:
        batch, device = output.values.batch, rates.DEVICES[output.device]
        weights, columns = len(batch.tensors) * math.prod(output.shape), batch.columns
        size = len(batch.tensors) * stored_bytes(output.format, output.shape)
        work.read(batch, 2 * weights, weights)
        work.store(size * (1 + output.keeps_rows) + 200 * len(batch.tensors), math.ceil(size / PACK_BYTES))
        if ALL_FORMATS[output.format].is_float:
            return
        searching = self._search_seconds(weights, output.format, device)
        if not output.replay:
            work.cpu_seconds += searching * (output.device == "cpu")
            work.device_seconds += searching * (output.device != "cpu")
            return
        stops_early = output.reference and output.reference.block == output.replay.block
        tokens = self._replay(output.replay, work, _PART_OF_A_TURN if stops_early else 1)
        flops: float = weights * columns
        if output.reference:
            self._replay(output.reference, work, _PART_OF_A_TURN if stops_early else 0)
            flops += 4 * weights * columns
        if output.row_run and (probes := (output.replay, "gradients")) not in work.reads:
            work.read(probes, 0)
            window = min(self._draft.recipe.window_tokens, max(tokens, 1))
            probed = window * len(probed_windows(tokens // window))
            self._forward(range(output.replay.block, output.replay.block + 1), probed, work, times=2)
        if (hessians := (output.replay, batch.inputs[0], output.values.consumes)) not in work.reads:
            work.read(hessians, 0)
            share = 1 if batch.first_expert is None else self._model.active_experts / self._model.experts
            times = 3 if output.reference else 1  # The drift's products are a whole square.
            flops += times * len(batch.tensors) * (tokens * share * columns**2 + 2 * columns**3)
        work.device_seconds += searching + weights / device.swept_weights + flops / device.flops

    @_add.register
    def _(self, output: SearchScales, work: Work) -> None:
        for each in output.consumers:
            weights = output.experts * math.prod(each.values.batch.tensors[0].shape)
            work.read((each.values.batch, each.index), 2 * weights, weights)
            tried = output.experts * _AWQ_ROWS * each.values.batch.columns
            work.idle_seconds += 3 * self._search_seconds(tried, each.format, rates.DEVICES["cpu"])
        work.store(_RECORD_BYTES)

    @_add.register
    def _(self, output: Export, work: Work) -> None:
        work.read(output.key, output.size)
        work.idle_seconds += output.size / rates.COPIED_BYTES
        work.store(output.header.size + 400 * len(output.parts))

    @_add.register
    def _(self, output: ExportProjector, work: Work) -> None:
        work.read(output.key, 2 * output.size, sum(math.prod(shape) for *_, shape in output.table))
        work.store(output.size, 1 + math.ceil(output.size / PACK_BYTES))

    @_add.register
    def _(self, output: CheckStructure, work: Work) -> None:
        size = sum(stored_bytes(*tensor[1:]) for tensor in output.expected)
        work.read(output.file.key, size, size / self._variants[output.file.key].size * self._model.parameters)

    @_add.register
    def _(self, output: InRuntime, work: Work) -> None:
        files = [self._nodes[each.key].output for each in output.files.values() if isinstance(each, Ref)]
        size = sum(each.size for each in files if isinstance(each, Export))
        work.read(output.key, 2 * size)
        kind = {TryInLlamaCpp: "llama.cpp", ServeInVllm: "server"}.get(type(output), "loader")
        work.idle_seconds += rates.RUNTIME_START_SECONDS[kind]
        if isinstance(output, TryInLlamaCpp) and output.projector:
            work.idle_seconds += rates.RUNTIME_START_SECONDS[kind]
            work.cpu_seconds += _PICTURE_CPU_SECONDS
        if isinstance(output, TryInLlamaCpp) and self._model.can_run:
            blocks = range(self._model.network.block_count)
            active = sum(self._sizes(block)[1] for block in blocks) / self._model.parameters
            work.cpu_seconds += _REPLY_TOKENS * size * active / rates.DEVICES["cpu"].memory_bytes
            self._read_blocks(blocks, work)  # The source then reads the replies.
            self._forward(blocks, _REPLY_TOKENS, work)

    @_add.register
    def _(self, output: Convert, work: Work) -> None:
        size = stored_bytes(output.float_type, (self._model.parameters,))
        work.read(
            output.key, 2 * sum(file.size for file in self._model.source.weights), self._model.parameters
        )
        work.idle_seconds += _SCRIPT_START_SECONDS + size / rates.COPIED_BYTES
        work.store(size, math.ceil(size / PACK_BYTES))

    @_add.register
    def _(self, output: WriteInLlamaCpp | CollectInLlamaCpp | SaveLogits | CompareLogits, work: Work) -> None:
        model, cpu = self._model, rates.DEVICES["cpu"]
        variant = self._variants.get(
            next(each.key for each in output.files.values() if isinstance(each, Ref))
        )
        size = variant.size if variant else sum(file.size for file in model.source.weights)
        work.read(tuple(output.files.values()), 2 * size)
        work.idle_seconds += rates.RUNTIME_START_SECONDS["llama.cpp"]
        routed = parameters(spec for spec in model.tensors if spec.expert is not None)
        active = model.parameters - routed * (1 - model.active_experts / model.experts)
        if isinstance(output, WriteInLlamaCpp):
            read = size * active / model.parameters
            work.cpu_seconds += len(output.openings) * output.width * read / cpu.memory_bytes
            return
        work.cpu_seconds += output.count * output.width * 2 * active / cpu.flops
        logits = output.count * logits_bytes(len(model_tokens(model)), output.width)
        if isinstance(output, SaveLogits):
            work.store(logits)
        elif isinstance(output, CompareLogits):
            work.read(output.logits, logits)
        else:
            work.store(4 * sum(spec.shape[-1] for spec in model.tensors if spec.role == Role.MATRIX))

    @_add.register
    def _(self, output: PlaceFile, work: Work) -> None:
        work.moved += output.size
        work.store(output.size)

    @_add.register
    def _(self, output: SampleLabels, work: Work) -> None:
        self._head((tokens := self._tokens(output.inputs)) / 2, work, times=3)
        work.store(1.5 * self._state_bytes(tokens), 2)

    @_add.register
    def _(self, output: PassBack, work: Work) -> None:
        self._read_blocks(output.blocks, work)
        self._forward(output.blocks, tokens := self._tokens(output.inputs), work, times=2)
        work.store(len(output.blocks) * self._state_bytes(tokens), len(output.blocks))

    @_add.register
    def _(self, output: EstimateBlockCosts, work: Work) -> None:
        blocks, batch = range(output.block, output.block + 1), output.candidate.values.batch
        if output.gradients not in work.reads:  # One pass serves all of a task's outputs.
            work.read(output.gradients, 0)
            self._read_blocks(blocks, work)
            self._forward(blocks, sum(map(self._tokens, output.inputs)), work, times=3)
        weights = sum(math.prod(each.shape) for each in batch.tensors)
        work.read(output.key, weights * ALL_FORMATS[output.candidate.format].bits / 8, 3 * weights)

    @_add.register
    def _(self, output: EstimateVocabularyCosts, work: Work) -> None:
        if "head" not in work.reads:
            self._head(sum(self._tokens(shard) for shard, _ in output.lookups) / 2 or 2048, work, times=3)
        weights = math.prod(output.candidate.values.batch.tensors[0].shape)
        work.read(output.key, weights * ALL_FORMATS[output.candidate.format].bits / 8, 3 * weights)
