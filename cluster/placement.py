"""Decides which ready task goes to which node. Ray still enforces every request."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from cluster.graph import Needs, Task

_MEMORY_STEP = 2**28  # Ray keeps a queue for each distinct request, so there should be few.


class Resources(NamedTuple):
    cpus: float
    gpus: float
    memory: float

    def cover(self, request: "Resources") -> bool:
        return self.cpus >= request.cpus and self.gpus >= request.gpus and self.memory >= request.memory

    def plus(self, other: "Resources", times: int = 1) -> "Resources":
        return Resources(*(mine + times * theirs for mine, theirs in zip(self, other, strict=True)))


class Assignment(NamedTuple):
    task: Task
    request: Resources
    node: str | None  # None leaves it in Ray's queue, where an autoscaler sees it.


_NOTHING = Resources(0, 0, 0)


def gpu_share(gpu_memory: int, per_gpu: int) -> float:
    """Quarters or halves of one GPU, which pack without gaps, or whole GPUs."""
    share = gpu_memory / per_gpu
    return next((step for step in (0, 0.25, 0.5) if share <= step), math.ceil(share))


class Placement:
    """It knows only this job's tasks. Where another job has filled a node, Ray moves the task on."""

    def __init__(self, memory_per_gpu: int) -> None:
        self.nodes: dict[str, Resources] = {}
        self._memory_per_gpu = memory_per_gpu
        self._used: dict[str, Resources] = defaultdict(lambda: _NOTHING)
        self._holders: dict[str | None, set[str]] = defaultdict(set)

    def set_nodes(self, nodes: Mapping[str, Resources]) -> None:
        self.nodes = {name: node for name, node in nodes.items() if node.cpus >= 1}

    def request(self, needs: Needs) -> Resources:
        memory = needs.memory // _MEMORY_STEP * _MEMORY_STEP
        least = Resources(1, gpu_share(needs.gpu_memory, self._memory_per_gpu), memory)
        cpus = max((int(node.cpus) for node in self.nodes.values() if node.cover(least)), default=needs.cpus)
        return least._replace(cpus=min(needs.cpus, cpus))

    def outgrows_a_gpu(self, needs: Needs) -> bool:
        return needs.gpu_memory > self._memory_per_gpu and not needs.spans_gpus

    def could_run(self, needs: Needs) -> bool:
        request = self.request(needs)
        return not self.outgrows_a_gpu(needs) and any(node.cover(request) for node in self.nodes.values())

    def choose(self, ready: Iterable[tuple[Task, Needs]]) -> Assignment | None:
        """The first task with room beside its weights; else the first with room, on the idlest node."""
        free = {name: node.plus(self._used[name], -1) for name, node in self.nodes.items()}
        with_a_cpu = [name for name in free if free[name].cpus >= 1]
        idlest_first = sorted(with_a_cpu, key=lambda name: -free[name].cpus / self.nodes[name].cpus)
        room: dict[Needs, list[str]] = {}
        fallback = None
        for task, needs in ready if idlest_first else ():
            if needs not in room:
                request = self.request(needs)
                room[needs] = [name for name in idlest_first if free[name].cover(request)]
            if holder := next((name for name in room[needs] if name in self._holders[task.locality]), None):
                return Assignment(task, self.request(needs), holder)
            if room[needs] and fallback is None:
                fallback = Assignment(task, self.request(needs), room[needs][0])
        return fallback

    def started(self, assignment: Assignment) -> None:
        if assignment.node:
            self._used[assignment.node] = self._used[assignment.node].plus(assignment.request)

    def ended(self, assignment: Assignment, ran_on: str | None = None) -> None:
        if assignment.node:
            self._used[assignment.node] = self._used[assignment.node].plus(assignment.request, -1)
        if ran_on and assignment.task.locality:
            self._holders[assignment.task.locality].add(ran_on)
