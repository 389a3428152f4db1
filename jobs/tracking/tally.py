"""Counts, for each stage, the tasks that ran and those that the cache spared."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from cluster.documents import Value
from cluster.graph import Task

if TYPE_CHECKING:
    from cluster.ray_pool import Done


class StageRecord(Value):
    planned: int  # Tasks found missing so far. It grows as a job learns its keys.
    ran: int
    cached: int
    task_seconds: float
    gpu_tasks: int
    nodes: list[str]


class Tally:
    """A job has one part for each model. Parts may use the same task labels."""

    def __init__(self) -> None:
        self._part = 0
        self._known: dict[int, Sequence[Task]] = {}
        self._planned: set[tuple[int, Task]] = set()
        self._pending: set[tuple[int, Task]] = set()
        self._done: list[tuple[Task, Done]] = []  # A task may run again in a later draft, for other outputs.

    def begin_part(self) -> None:
        self._part += 1

    def know(self, tasks: Sequence[Task]) -> None:
        """The part's whole graph, in place of any earlier estimate."""
        self._known[self._part] = tasks

    def plan(self, tasks: Sequence[Task]) -> None:
        self._planned.update((self._part, task) for task in tasks)
        self._pending.update((self._part, task) for task in tasks)

    def finish(self, task: Task, done: "Done") -> None:
        self._pending.discard((self._part, task))
        self._done.append((task, done))

    def stages(self) -> dict[str, StageRecord]:
        known = [(part, task) for part, tasks in self._known.items() for task in tasks]
        planned = Counter(
            [*(task.stage for _, task in self._pending), *(task.stage for task, _ in self._done)]
        )
        cached = Counter(task.stage for part, task in known if (part, task) not in self._planned)
        records = {}
        for stage in dict.fromkeys([*(task.stage for _, task in known), *planned]):
            done = [done for task, done in self._done if task.stage == stage]
            records[stage] = StageRecord(
                planned=planned[stage],
                ran=len(done),
                cached=cached[stage],
                task_seconds=round(sum(each.seconds for each in done), 3),
                gpu_tasks=sum(each.gpus > 0 for each in done),
                nodes=sorted({each.node[:12] for each in done}),
            )
        return records
