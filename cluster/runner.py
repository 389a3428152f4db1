"""Runs the tasks whose results the store lacks, for one model or many. Ray starts only when there is one."""

import time
from collections import Counter, deque
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from typing import Protocol, Self, TypeVar

from cluster.cache import Cache
from cluster.embedded import embedded_ray, ray_is_running
from cluster.errors import DamagedBlob, InputError, OutOfMemory, QuantfleetError, Unavailable
from cluster.graph import Graph, Task
from cluster.outputs import Done, Output, Ref
from cluster.pool import InlinePool, Pool
from cluster.prefetch import Prefetcher
from cluster.schedule import Round, Schedule, Step

T = TypeVar("T")
# A model's part of a job. Whenever it waits for tasks, it lets the others go on.
Work = Generator[Round, None, T]

MAX_ATTEMPTS = 4
MODELS_AT_ONCE = 4  # The driver holds a graph for each.
_POLL_SECONDS = 1
_NODE_RETURN_SECONDS = 120  # How long tasks wait for a node after the last one that fits has gone.


class Observer(Protocol):
    def starting(self, graph: Graph) -> None:
        """Called before the cache is consulted."""

    def planned(self, batches: Mapping[Task, list[Output]]) -> None:
        """These are about to run."""

    def finished(self, task: Task, done: Done) -> None: ...

    def note(self, message: str) -> None: ...

    def tick(self) -> None:
        """Called between tasks, and with Ray at least every second. Raising stops them."""


class Runner:
    """Unless `inline`, it uses the Ray that this process has joined, or else starts a private one."""

    def __init__(self, cache: Cache, observer: Observer, *, inline: bool = False) -> None:
        self.cache, self.observer, self.inline = cache, observer, inline
        self.schedule, self._prefetcher = Schedule(), Prefetcher()
        self._exit_stack = ExitStack()
        self._last_fit = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._exit_stack:
            for step in self.schedule.running:
                self.pool.cancel(step)

    @cached_property
    def pool(self) -> Pool:
        if self.inline:
            return InlinePool(self.cache.store)
        if not ray_is_running():
            self.observer.note("Starting Ray")
            self._exit_stack.enter_context(embedded_ray())
        from cluster.ray_pool import RayPool

        return RayPool(self.cache.store.uri)

    def check_fits(self, tasks: Iterable[Task]) -> None:
        for task in {task.needs: task for task in tasks}.values():
            if refusal := self.pool.fleet.refusal(task):
                raise InputError(refusal)

    def make(
        self, graph: Graph, targets: Sequence[Ref], found: Callable[[Container[Task]], None] = lambda _: None
    ) -> Work[None]:
        """Put every target's result in the cache. A failed task stops only the tasks that need it.

        `found` is first told which tasks the cache lacks.
        """
        damaged: Counter[str] = Counter()
        self.observer.starting(graph)
        found(batches := graph.missing(targets, self.cache))
        while batches:
            self.check_fits(batches)
            given = {
                blob for batch in batches.values() for blob in graph.blobs_of(batch) if blob in graph.given
            }
            self.cache.store.each(
                lambda blob: self.cache.blobs.put(b"".join(graph.given[blob])), list(self.cache.absent(given))
            )
            steps = self.schedule.add(waiting := Round(graph), batches)
            self.observer.planned({step.task: step.batch for step in steps})
            if not (self.inline or self.cache.store.is_local):
                self._prefetcher.add(graph, batches)
            yield waiting
            for task in batches:  # Some never began: they were dropped, or another model made their outputs.
                self._prefetcher.overtaken_by(task)
            if waiting.is_whole:
                return
            # The reader removed each damaged blob, so the next round makes it again.
            lost = {error.sha256 for error in waiting.errors if isinstance(error, DamagedBlob)}
            damaged.update(lost)
            for error in waiting.errors:
                if not isinstance(error, DamagedBlob) or damaged[error.sha256] >= MAX_ATTEMPTS:
                    raise error
            if lost:
                self.observer.note(f"Damaged or missing in the store: {len(lost)} blobs. Making them again.")
            batches = graph.missing(targets, self.cache)

    def run(self, work: Work[T]) -> T:
        (result,) = self.run_all([work])
        return result

    def run_all(self, works: Iterable[Work[T]]) -> Iterator[T]:
        """Yield what each work returns, as it does. Another begins whenever nodes would be idle."""
        unbegun, waiting = deque(works), dict[Work[T], Round]()
        while unbegun or waiting:
            if waiting:
                self._dispatch()
            due = next((work for work, awaited in waiting.items() if not awaited.left), None)
            if not due and unbegun and len(waiting) < MODELS_AT_ONCE and not self.schedule.ready:
                due = unbegun.popleft()
            if not due:
                self._await_a_task()
                continue
            if self.schedule.ready:  # Drafting a graph takes seconds, for which the nodes need tasks in hand.
                self._dispatch(queued=2 * int(self.pool.fleet.capacity.cpus))
            try:
                waiting[due] = next(due)
            except StopIteration as end:
                waiting.pop(due, None)
                yield end.value

    def _dispatch(self, queued: int = 0) -> None:
        fleet = self.pool.fleet
        while started := self.schedule.start_next(fleet, queued):
            step, node = started
            nodes = step.rounds[0].graph.nodes
            inputs = {key: self.cache.results[key] for each in step.batch for key in nodes[each.key].refs}
            self._prefetcher.overtaken_by(step.task)
            self.pool.submit(step, self.schedule.running[step], node, inputs)
        request = fleet.request(Prefetcher.needs)
        while self.schedule.has_room(fleet, request) and (fetch := self._prefetcher.next(len(fleet.nodes))):
            self.schedule.start(fetch, request)
            self.pool.submit(fetch, request, None, {})

    def _await_a_task(self) -> None:
        if not (self.schedule.running or self.schedule.ready):
            raise RuntimeError("The tasks wait for each other in a circle.")
        self.observer.tick()
        if not (ended := self.pool.wait(_POLL_SECONDS)):
            self._check_nodes_remain()
            return
        step, outcome = ended
        self.schedule.stopped(step, outcome.node if isinstance(outcome, Done) else None)
        if not step.rounds:
            return  # Whatever stopped a fetch, the task that needs the blobs will meet and report.
        if isinstance(outcome, Done):
            self._last_fit = time.monotonic()
            self.cache.results.update(outcome.results)
            self.observer.finished(step.task, outcome)
            self.schedule.made(step, step.batch)
        elif not isinstance(outcome, Unavailable):
            self.schedule.give_up(step, outcome)
        elif step.attempts >= MAX_ATTEMPTS:
            self.schedule.give_up(step, QuantfleetError(f"{outcome} Gave up after {MAX_ATTEMPTS} tries."))
        else:
            self._try_again(step, outcome)

    def _try_again(self, step: Step, error: Unavailable) -> None:
        self.observer.note(f"{error} Trying again.")
        if isinstance(error, OutOfMemory):
            doubled = replace(step.needs, memory=2 * step.needs.memory)
            larger = replace(doubled, gpu_memory=2 * doubled.gpu_memory), doubled
            step.needs = next(filter(self.pool.fleet.could_run, larger), step.needs)
        with suppress(
            QuantfleetError
        ):  # The store may be what failed, and one task must not end every model.
            saved = self.cache.find_whole(output.key for output in step.batch if output.cached)
            self.schedule.made(step, [output for output in step.batch if output.key in saved])
        if step.batch:
            self.schedule.make_ready(step)

    def _check_nodes_remain(self) -> None:
        fleet, steps = self.pool.fleet, [*self.schedule.running, *self.schedule.ready]
        for step in steps:
            if step.needs != step.task.needs and not fleet.could_run(step.needs):
                step.needs = step.task.needs  # The node for a larger second try has gone.
                self._withdraw(step)
                self.schedule.make_ready(step)
        refused = {step: why for step in steps if step.rounds and (why := fleet.refusal(step.task))}
        if not refused:
            self._last_fit = time.monotonic()
        elif time.monotonic() - self._last_fit > _NODE_RETURN_SECONDS:
            for step, why in refused.items():
                self._withdraw(step)
                self.schedule.give_up(step, QuantfleetError(f"The cluster lost nodes. {why}"))

    def _withdraw(self, step: Step) -> None:
        if step in self.schedule.running:
            self.pool.cancel(step)
            self.schedule.stopped(step)
        else:
            self.schedule.ready.remove(step)
