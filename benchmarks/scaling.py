"""Estimates for models too large to run here, from the planner's own graph and the runner's own placement.

    python -m benchmarks.scaling

Nothing is measured: task times come from the rates below.
"""

import heapq
import json
import math
import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass

from tokenizers import Tokenizer, models, pre_tokenizers

from cluster.blobs import Blob
from cluster.cache import Cache
from cluster.documents import now
from cluster.graph import Task
from cluster.outputs import Output
from cluster.placement import Assignment, Placement, Resources
from cluster.prefetch import Prefetcher
from cluster.runner import CANDIDATES
from cluster.store import open_store
from cluster.store.base import REMOTE_STREAMS
from jobs import load_recipe
from jobs.graphs.draft import Draft
from jobs.graphs.job import JobGraph, draft_job
from jobs.planner.plan import make_plan
from jobs.planner.request import DataFile, Inputs, Request
from workers.model.description import describe
from workers.model.specs import parameters
from workers.sources.source import Source, WeightFile
from workers.stages.evaluate import Score
from workers.stages.export import Export
from workers.stages.ingest import Ingest
from workers.stages.passes import Pass
from workers.stages.quantize import Encode
from workers.stages.structure import CheckStructure
from workers.tensors import TensorEntry, stored_bytes

GB = 10**9
STREAM_RATE = 0.1 * GB  # One S3 connection.
CACHE_RATE = 1.5 * GB  # Reading, hashing and widening cached bfloat16, for each CPU.
DECODE_RATE = 0.15e9  # Weights a second through the gguf package, for each CPU.
ENCODE_RATE = 0.18e9  # As on a CPU. The GPU kernels have never been timed.
GPU_FLOPS = 30e12  # In float32.
NODE_CPUS, NODE_MEMORY, GPU_MEMORY = 12, 120 * GB, 80 * GB  # For each GPU. A node has up to 8.


@dataclass(frozen=True)
class Shape:
    width: int
    inner: int
    blocks: int
    vocabulary: int
    active: float = 1  # The share of a block's weights that each token uses.


SHAPES = {
    "9B": Shape(4096, 13824, 32, 248320),
    "70B": Shape(8192, 28672, 80, 128256),
    "235B MoE": Shape(4096, 128 * 1536, 94, 151936, active=0.09),  # The experts, as one wide layer.
}


def draft_for(shape: Shape, empty_store: str) -> JobGraph:
    config = {
        "model_type": "llama",
        "hidden_size": shape.width,
        "intermediate_size": shape.inner,
        "num_hidden_layers": shape.blocks,
        "num_attention_heads": shape.width // 128,
        "num_key_value_heads": 8,
        "vocab_size": shape.vocabulary,
        "eos_token_id": 0,
    }
    files: list[list[TensorEntry]] = [[]]
    for spec in describe(config, "").specs.values():
        if (offset := sum(entry.size for entry in files[-1])) > 4 * GB:
            files, offset = [*files, []], 0
        size = stored_bytes("BF16", spec.shape)
        files[-1].append(TensorEntry(name=spec.name, type="BF16", shape=spec.shape, offset=offset, size=size))
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate("ab")}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    small = {"config.json": json.dumps(config).encode(), "tokenizer.json": tokenizer.to_str().encode()}
    texts = {"a": b"a" * 20_000, "b": b"b" * 20_000}
    weights = [
        WeightFile(
            name=str(i), location=f"s3://x/{i}", size=sum(e.size for e in held), stamp="", tensors=tuple(held)
        )
        for i, held in enumerate(files)
    ]
    side_files = {name: Blob.of(data) for name, data in small.items()}
    request = Request(
        kind="quantize",
        recipe=load_recipe(model="x", method="imatrix", calibration="a", eval_text="b"),
        name="x",
        source=Source(
            kind="s3", id="x", revision=None, weights=tuple(weights), side_files=side_files, unused_files=()
        ),
        texts={
            n: DataFile(name=n, content=Blob.of(data), **Blob.of(data).model_dump())
            for n, data in texts.items()
        },
        imatrices={},
        candidate=(),
        candidate_vocabulary=None,
        pinned_at=now(),
    )
    contents = {Blob.of(data): data for data in [*small.values(), *texts.values()]}
    return draft_job(make_plan(Inputs(request, contents)), Cache(open_store(empty_store)), "cuda")


@dataclass
class Work:
    reads: dict[str, int]  # What a node's cache could hold, and its size.
    other_bytes: float = 0  # Written, or read only once.
    cpu_seconds: float = 0  # Spread over the task's CPUs.
    gpu_seconds: float = 0


def work_of(batch: list[Output], draft: Draft, shape: Shape) -> Work:
    work, model, variant = Work({}), draft.model, draft.plan.variants[0]
    tokens = draft.recipe.shard_windows * draft.recipe.window_tokens
    sizes = {tensor.spec.name: stored_bytes(tensor.type, tensor.spec.shape) for tensor in variant.tensors}
    for output in batch:
        blobs = draft.graph.nodes[output.key].blobs
        work.reads |= {blob.sha256: blob.size for blob in blobs}
        work.cpu_seconds += sum(blob.size for blob in blobs) / CACHE_RATE
        if isinstance(output, Ingest):
            work.other_bytes += 2 * output.file.size
        elif isinstance(output, Encode):
            work.other_bytes += stored_bytes(output.format, output.shape)
            work.cpu_seconds += math.prod(output.shape) / ENCODE_RATE
        elif isinstance(output, Export):  # Read and written, and then again to publish it.
            work.other_bytes += 4 * output.size
        elif isinstance(output, CheckStructure):
            work.other_bytes += sum(stored_bytes(*tensor[1:]) for tensor in output.expected)
            work.cpu_seconds += sum(math.prod(tensor[2]) for tensor in output.expected) / DECODE_RATE
        elif isinstance(output, Pass | Score):
            is_pass = isinstance(output, Pass)
            blocks = output.blocks if isinstance(output, Pass) else ()
            specs = [spec for block in blocks for spec in model.blocks[block]] or model.around_head
            work.gpu_seconds += 2 * tokens * parameters(specs) * (shape.active if is_pass else 1) / GPU_FLOPS
            work.other_bytes += 2 * 4 * tokens * shape.width
            if not isinstance(output, Pass) or output.weights.files:
                work.reads |= {spec.name: sizes[spec.name] for spec in specs}
                work.cpu_seconds += parameters(specs) / DECODE_RATE
    return work


class Job:
    def __init__(self, shape: Shape, empty_store: str) -> None:
        built = draft_for(shape, empty_store)
        draft = built.draft
        self.graph = draft.graph
        self.batches = batches = draft.graph.missing([*draft.waiting, *built.targets], draft.cache)
        self.work = {task: work_of(batch, draft, shape) for task, batch in batches.items()}
        makers = {output.key: task for task, batch in batches.items() for output in batch}
        self.first = {makers[ref.key] for ref in draft.waiting}  # The driver waits for these before the rest.
        self.inputs = {
            task: {makers[key] for output in batch for key in draft.graph.inputs_of(output.key)}
            | (set() if task in self.first else self.first)
            for task, batch in batches.items()
        }


class Simulation:
    def __init__(self, job: Job, gpus: int, *, prefetch: bool) -> None:
        self.job, self.placement, each = job, Placement(GPU_MEMORY), min(gpus, 8)
        node = Resources(each * NODE_CPUS, each, each * NODE_MEMORY)
        self.placement.set_nodes({str(number): node for number in range(gpus // each)})
        later = {task: batch for task, batch in job.batches.items() if prefetch and task not in job.first}
        self.prefetcher = Prefetcher(job.graph, later)
        self.held: dict[str | None, set[str]] = defaultdict(set)
        self.running: list[tuple[float, str, Assignment, Work]] = []
        self.paths: dict[Task, Counter[str]] = {}  # Milliseconds in each stage on the longest way to a task.
        self.clock = self.moved = 0.0

    def _start(self, chosen: Assignment, work: Work) -> None:
        task = chosen.task
        self.placement.started(chosen)
        traffic = work.other_bytes + sum(
            size for item, size in work.reads.items() if item not in self.held[chosen.node]
        )
        self.moved += traffic
        network = traffic / (STREAM_RATE * REMOTE_STREAMS)
        seconds = max(network, work.cpu_seconds / chosen.request.cpus, work.gpu_seconds)  # They overlap.
        before = (self.paths[source] for source in self.job.inputs.get(task, ()))
        self.paths[task] = max(before, key=Counter.total, default=Counter()) + Counter(
            {task.stage: round(1000 * seconds)}
        )
        heapq.heappush(self.running, (self.clock + seconds, str(task), chosen, work))

    def run(self) -> "Simulation":
        waiting = {task: set(sources) for task, sources in self.job.inputs.items()}
        first_left = set(self.job.first)
        while waiting or self.running:
            ready = [task for task, sources in waiting.items() if not sources]
            while chosen := self.placement.choose((task, task.needs) for task in ready[:CANDIDATES]):
                ready.remove(chosen.task)
                del waiting[chosen.task]
                self.prefetcher.overtaken_by(chosen.task)
                self._start(chosen, self.job.work[chosen.task])
            nodes = 0 if first_left else len(self.placement.nodes)
            while chosen := self.placement.choose(self.prefetcher.upcoming(nodes)):
                self._start(
                    chosen,
                    Work({blob.sha256: blob.size for blob in self.prefetcher.begin(chosen.task).blobs}),
                )
            self.clock, _, done, work = heapq.heappop(self.running)
            self.placement.ended(done, done.node)
            self.held[done.node] |= work.reads.keys()
            for sources in [first_left, *waiting.values()]:
                sources.discard(done.task)
        return self


def _row(job: Job, gpus: int) -> list[str]:
    ours, plain = (Simulation(job, gpus, prefetch=prefetch).run() for prefetch in (True, False))
    critical = max(ours.paths.values(), key=Counter.total)
    stage, most = critical.most_common(1)[0]
    host, gpu = (
        max(getattr(task.needs, kind) for task in job.batches) / GB for kind in ("memory", "gpu_memory")
    )
    return [
        f"{ours.moved / GB:,.0f}",
        f"{host:.0f} / {gpu:.0f}",
        f"{critical.total() / 60_000:.1f} ({stage} {most / critical.total():.0%})",
        f"{ours.clock / 60:.1f}",
        f"{plain.clock / 60:.1f}",
    ]


def main() -> None:
    print(
        "| Model | GPUs | GB moved | Largest task, host / GPU GB | Critical path | Job | Without prefetch |"
    )
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as store:
        for name, shape in SHAPES.items():
            job = Job(shape, store)
            for gpus in (1, 8, 64):
                print("|", " | ".join([name, str(gpus), *_row(job, gpus)]), "|", flush=True)


if __name__ == "__main__":
    main()
