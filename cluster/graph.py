"""A graph of outputs, and the tasks that would make the ones the cache lacks."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from cluster.blobs import Blob
from cluster.cache import Cache
from cluster.documents import instances_in, sha256_hex
from cluster.outputs import Output, Ref


@dataclass(frozen=True)
class Needs:
    """What a task asks of a node. Results must not depend on it."""

    memory: int = 0
    cpus: int = 1  # A wish: a smaller node gives what it has.
    gpu_memory: int = 0  # Above zero asks for a share of a GPU.
    way_out: str = "Add a larger node."
    spans_gpus: bool = False  # Whether several GPUs may hold `gpu_memory` between them.
    disk: int = 0  # Scratch files, beyond the node's cache.

    def __or__(self, other: "Needs") -> "Needs":
        """Enough for either."""
        amounts = ("memory", "cpus", "gpu_memory", "disk")
        return replace(self, **{name: max(getattr(self, name), getattr(other, name)) for name in amounts})


@dataclass(frozen=True)
class Task:
    """Outputs that are added under equal tasks are made together."""

    stage: str
    label: str
    needs: Needs = field(default=Needs(), compare=False)
    # Tasks that read the same weights name them here, and prefer the node that read them last.
    locality: str | None = field(default=None, compare=False)
    model: str = ""  # The graph fills this in, so that the tasks of many models can run side by side.

    def __str__(self) -> str:
        return f"{self.stage} {self.label}" + (f" of {self.model}" if self.model else "")


class Node(NamedTuple):
    output: Output
    task: Task
    refs: tuple[str, ...]
    blobs: tuple[Blob, ...]


class Graph:
    def __init__(self, model: str = "") -> None:
        self.model = model
        self.nodes: dict[str, Node] = {}
        self._needs: dict[Task, Needs] = {}  # The most that any of a task's outputs asked for.
        self._guessed: set[str] = set()  # Stand-ins, and the keys that follow from them. No store has those.
        self.given: dict[Blob, tuple[bytes, ...]] = {}
        self._makers: dict[str, str] = {}  # By the digest of each blob.

    def add(self, output: Output, task: Task) -> Ref:
        if output.key not in self.nodes:
            inputs = instances_in(output, (Ref, Blob))
            refs = tuple(each.key for each in inputs if type(each) is Ref)
            blobs = tuple(each for each in inputs if type(each) is Blob)
            self.nodes[output.key] = Node(output, task, refs, blobs)
            if not (
                self._guessed.isdisjoint(refs) and self._guessed.isdisjoint(blob.sha256 for blob in blobs)
            ):
                self._guessed.add(output.key)
            needs = self._needs.setdefault(task, task.needs)
            self._needs[task] = needs if needs is task.needs else needs | task.needs
        return Ref(key=output.key)

    def give(self, *parts: bytes) -> Blob:
        """Offer bytes of the driver's own as an input. They are stored only if a task needs them."""
        blob = Blob.of(b"".join(parts))
        self.given[blob] = parts
        return blob

    def stand_in(self, label: str, size: int) -> Blob:
        """Takes the place of a blob whose digest is not known yet. Nothing that names one is ever run."""
        self._guessed.add(sha256 := sha256_hex(label.encode()))
        return Blob(sha256=sha256, size=size)

    def credit(self, maker: Ref, blobs: Iterable[Blob]) -> None:
        """Say which output made blobs that others name directly, so that a lost one can be made again."""
        self._makers.update((blob.sha256, maker.key) for blob in set(blobs) if blob not in self.given)

    def maker_of(self, blob: Blob) -> str | None:
        return self._makers.get(blob.sha256)

    def blobs_of(self, batch: Iterable[Output]) -> set[Blob]:
        return {blob for output in batch for blob in self.nodes[output.key].blobs}

    def inputs_of(self, key: str) -> set[str]:
        node = self.nodes[key]
        return {maker for maker in map(self.maker_of, node.blobs) if maker and maker != key}.union(node.refs)

    def _settled(self, task: Task) -> Task:
        locality = task.locality and f"{self.model}: {task.locality}"
        return replace(task, needs=self._needs[task], locality=locality, model=self.model)

    def tasks(self) -> list[Task]:
        return list(map(self._settled, self._needs))

    def missing(self, targets: Iterable[Ref], cache: Cache) -> dict[Task, list[Output]]:
        """Walk back from the targets to what must run, in the order added.

        A target needs only its record. An input of something that runs needs its blobs too.
        """
        wanted = {target.key for target in targets}
        absent = (
            wanted - cache.find(key for key in wanted - self._guessed if self.nodes[key].output.cached).keys()
        )
        seen, frontier = set(absent), set(absent)
        while frontier:
            inputs = {source for key in frontier for source in self.inputs_of(key)} - seen
            seen |= inputs
            frontier = inputs - cache.find_whole(inputs - self._guessed).keys()
            absent |= frontier
        batches: dict[Task, list[Output]] = {}
        for key, node in self.nodes.items():
            if key in absent:
                batches.setdefault(node.task, []).append(node.output)
        return {self._settled(task): batch for task, batch in batches.items()}
