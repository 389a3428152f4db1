"""Runs the tasks of a graph whose results the store lacks. Ray starts only when there is one."""

import bisect
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol, Self

from cluster.cache import Cache
from cluster.embedded import embedded_ray, ray_is_running
from cluster.errors import DamagedBlob, InputError, OutOfMemory, QuantfleetError, Unavailable
from cluster.graph import Graph, Needs, Task
from cluster.outputs import Done, Output, Ref
from cluster.placement import Assignment
from cluster.prefetch import Fetch, Prefetcher

if TYPE_CHECKING:
    from cluster.ray_pool import RayPool

MAX_ATTEMPTS = 4
CANDIDATES = 64  # How far down the ready tasks to look for one whose weights a free node holds.
_POLL_SECONDS = 1
_NODE_RETURN_SECONDS = 120  # How long tasks wait for a node after the last one that fits has gone.


class Observer(Protocol):
    def starting(self, graph: Graph) -> None:
        """Called before the cache is consulted."""

    def planned(self, tasks: Sequence[Task]) -> None:
        """These are about to run."""

    def finished(self, task: Task, done: Done) -> None: ...

    def note(self, message: str) -> None: ...

    def tick(self) -> None:
        """Called at least every second while tasks run. Raising stops them."""


class Runner:
    """Uses the Ray that this process has joined, or else starts a private one."""

    def __init__(self, cache: Cache, observer: Observer) -> None:
        self.cache = cache
        self.observer = observer
        self._exit_stack = ExitStack()
        self._pool: RayPool | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    @property
    def pool(self) -> "RayPool":
        if self._pool is None:
            if not ray_is_running():
                self.observer.note("Starting Ray")
                self._exit_stack.enter_context(embedded_ray())
            from cluster.ray_pool import RayPool

            self._pool = RayPool(self.cache.store.uri)
        return self._pool

    def check_fits(self, tasks: Iterable[Task]) -> None:
        for task in {task.needs: task for task in tasks}.values():
            self.pool.check_fits(task)

    def run(self, graph: Graph, targets: Sequence[Ref]) -> None:
        """Put every target's result in the cache. A failed task stops only the tasks that need it."""
        damaged: Counter[str] = Counter()
        self.observer.starting(graph)
        while batches := graph.missing(targets, self.cache):
            self.check_fits(batches)
            self._store_given(graph, batches)
            self.observer.planned(list(batches))
            try:
                errors = _Round(graph, batches, self).run()
            finally:
                self.pool.cancel_all()
            if not errors:
                return
            # The reader removed each damaged blob, so the next round makes it again.
            lost = {error.sha256 for error in errors if isinstance(error, DamagedBlob)}
            damaged.update(lost)
            for error in errors:
                if not isinstance(error, DamagedBlob) or damaged[error.sha256] >= MAX_ATTEMPTS:
                    raise error
            self.observer.note(f"Damaged or missing in the store: {len(lost)} blobs. Making them again.")

    def _store_given(self, graph: Graph, batches: dict[Task, list[Output]]) -> None:
        used = {blob for batch in batches.values() for blob in graph.blobs_of(batch)}
        absent = self.cache.absent(used & graph.given.keys())
        self.cache.store.each(self.cache.blobs.put, [graph.given[blob] for blob in absent])


class _Round:
    """One pass over a set of tasks. The work for each task does not grow with their number."""

    def __init__(self, graph: Graph, batches: dict[Task, list[Output]], runner: Runner) -> None:
        self.graph, self.batches = graph, batches
        self.cache, self.pool, self.observer = runner.cache, runner.pool, runner.observer
        self.prefetcher = Prefetcher(graph, {} if runner.cache.store.is_local else batches)
        self.tasks = list(batches)
        self.rank = {task: rank for rank, task in enumerate(self.tasks)}
        self.needs = [task.needs for task in self.tasks]
        self.attempts: Counter[Task] = Counter()
        self.errors: list[Exception] = []
        self.unmet: dict[Task, int] = {}
        self.followers: dict[Task, list[Task]] = defaultdict(list)
        makers = {output.key: task for task, batch in batches.items() for output in batch}
        for task, batch in batches.items():
            inputs = {key for output in batch for key in graph.inputs_of(output.key)}
            sources = {makers[key] for key in inputs if key in makers}
            self.unmet[task] = len(sources)
            for source in sources:
                self.followers[source].append(task)
        self.ready = [self.rank[task] for task in self.tasks if not self.unmet[task]]
        self.last_fit = time.monotonic()

    def run(self) -> list[Exception]:
        while self.ready or self.pool.is_busy:
            while assignment := self.pool.choose(self._candidates()):
                self._submit(assignment)
            while assignment := self.pool.placement.choose(self._fetches()):
                self.pool.submit(assignment, [self.prefetcher.begin(assignment.task)], {})
            self.observer.tick()
            match self.pool.wait(_POLL_SECONDS):
                case None:
                    self._check_nodes_remain()
                case (task, _) if task.stage == Fetch.stage:
                    pass  # Whatever stopped a fetch, the task that needs the blobs will meet and report.
                case (task, Done() as done):
                    self.cache.results.update(done.results)
                    self.observer.finished(task, done)
                    self._release_followers(task)
                case (task, Exception() as error):
                    self._failed(task, error)
        if not self.errors and any(self.unmet.values()):
            raise RuntimeError("The tasks wait for each other in a circle.")
        return self.errors

    def _candidates(self) -> list[tuple[Task, Needs]]:
        return [(self.tasks[rank], self.needs[rank]) for rank in self.ready[:CANDIDATES]]

    def _fetches(self) -> list[tuple[Task, Needs]]:
        return self.prefetcher.upcoming(len(self.pool.placement.nodes))

    def _submit(self, assignment: Assignment) -> None:
        task = assignment.task
        self.ready.remove(self.rank[task])
        batch = self.batches[task]
        refs = {key for output in batch for key in self.graph.nodes[output.key].refs}
        inputs = {key: self.cache.results[key] for key in refs}
        self.attempts[task] += 1
        self.prefetcher.overtaken_by(task)
        self.pool.submit(assignment, batch, inputs)

    def _release_followers(self, task: Task) -> None:
        self.last_fit = time.monotonic()
        for follower in self.followers[task]:
            self.unmet[follower] -= 1
            if not self.unmet[follower]:
                bisect.insort(self.ready, self.rank[follower])

    def _failed(self, task: Task, error: Exception) -> None:
        if not isinstance(error, Unavailable):
            self.errors.append(error)
            return
        if self.attempts[task] >= MAX_ATTEMPTS:
            self.errors.append(QuantfleetError(f"{error} Gave up after {MAX_ATTEMPTS} tries."))
            return
        self.observer.note(f"{error} Trying again.")
        if isinstance(error, OutOfMemory):
            needs = self.needs[self.rank[task]]
            doubled = replace(needs, memory=2 * needs.memory)
            larger = replace(doubled, gpu_memory=2 * needs.gpu_memory), doubled
            self.needs[self.rank[task]] = next(filter(self.pool.placement.could_run, larger), needs)
        saved = self.cache.find_whole(output.key for output in self.batches[task] if output.cached)
        self.batches[task] = [output for output in self.batches[task] if output.key not in saved]
        if self.batches[task]:
            bisect.insort(self.ready, self.rank[task])
        else:
            self._release_followers(task)

    def _check_nodes_remain(self) -> None:
        try:
            for task in [*self.pool.running(), *(task for task, _ in self._candidates())]:
                self.pool.check_fits(task)
            for rank in self.ready[:CANDIDATES]:
                if not self.pool.placement.could_run(self.needs[rank]):
                    self.needs[rank] = self.tasks[rank].needs  # The node for a larger second try has gone.
            self.last_fit = time.monotonic()
        except InputError as error:
            if time.monotonic() - self.last_fit > _NODE_RETURN_SECONDS:
                raise QuantfleetError(f"The cluster lost nodes. {error}") from None
