"""Uses idle nodes to fetch the weights of tasks that are still waiting.

Tasks that form a chain would otherwise each begin with a download, one after another.
"""

from collections.abc import Mapping, Sequence

from cluster.blobs import Blob
from cluster.documents import Value
from cluster.graph import Graph, Needs, Task
from cluster.outputs import Context, Output
from cluster.schedule import Step

_AHEAD_PER_NODE = 3  # More would push unused weights out of a node's cache.


class Fetch(Output):
    stage = "prefetch"
    cached = False

    blobs: tuple[Blob, ...]

    def make(self, context: Context) -> Value:
        for blob in self.blobs:
            context.blobs.prefetch(blob)
        return Value()


class Prefetcher:
    needs = Needs(memory=2**29)

    def __init__(self) -> None:
        self._cold: dict[str | None, set[Blob]] = {}
        self._ahead: set[str | None] = set()

    def add(self, graph: Graph, batches: Mapping[Task, Sequence[Output]]) -> None:
        made_here = {output.key for batch in batches.values() for output in batch}
        for task, batch in batches.items():
            stored = {blob for blob in graph.blobs_of(batch) if graph.maker_of(blob) not in made_here}
            if task.locality and stored:
                self._cold.setdefault(task.locality, set()).update(stored)

    def next(self, nodes: int) -> Step | None:
        """The next fetch, if one is due."""
        if not self._cold or len(self._ahead) >= _AHEAD_PER_NODE * nodes:
            return None
        self._ahead.add(locality := next(iter(self._cold)))
        task = Task(Fetch.stage, str(locality), self.needs, locality)
        return Step(task, [Fetch(blobs=tuple(self._cold.pop(locality)))], self.needs)

    def overtaken_by(self, task: Task) -> None:
        """The task has begun, so it is too late to fetch ahead for it."""
        self._cold.pop(task.locality, None)
        self._ahead.discard(task.locality)
