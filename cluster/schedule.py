"""The tasks of every model in a job, as one graph: which are ready, and which to hand to Ray next."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from operator import attrgetter, sub

from cluster.fleet import Fleet, Resources, total
from cluster.graph import Graph, Needs, Task
from cluster.outputs import Output

_CANDIDATES = 64  # How far down the ready tasks to look for one whose weights a free node holds.
_QUEUED_FOR_AUTOSCALER = 32


@dataclass(eq=False)
class Round:
    """The tasks that one model waits for."""

    graph: Graph
    left: int = 0
    errors: list[Exception] = field(default_factory=list)
    is_whole: bool = True  # False once a task has failed, even one that another model began.


@dataclass(eq=False)
class Step:
    """A task on its way. The first of `rounds` began it, and others may wait for the same outputs."""

    task: Task
    batch: list[Output]
    needs: Needs  # A second try may ask for more than the task did.
    rounds: list[Round] = field(default_factory=list)
    rank: int = 0
    attempts: int = 0
    unmet: int = 0
    followers: list["Step"] = field(default_factory=list)


class Schedule:
    """Ray places tasks. This only holds them back until there is room, so that their order is ours."""

    def __init__(self) -> None:
        self.running: dict[Step, Resources] = {}
        self._queued: set[Step] = set()  # Those that were handed to Ray with no room for them.
        self._asked = Resources()  # By the others.
        self.ready: list[Step] = []
        self._makers: dict[str, Step] = {}  # By the key of each output that is on its way.
        self._holders: dict[str | None, list[str]] = defaultdict(list)  # The nodes that read some weights.
        self._freed: str | None = None  # The node that last finished a task.
        self._ranks = itertools.count()

    def add(self, waiting: Round, batches: Mapping[Task, list[Output]]) -> list[Step]:
        """Returns the new steps: an output that another model is making is not made twice."""
        steps, shared = [], set[Step]()
        for task, batch in batches.items():
            shared.update(self._makers[each.key] for each in batch if each.key in self._makers)
            if own := [each for each in batch if each.key not in self._makers]:
                steps.append(Step(task, own, task.needs, rank=next(self._ranks)))
        self._makers |= {output.key: step for step in steps for output in step.batch}
        for step in [*shared, *steps]:
            step.rounds.append(waiting)
            waiting.left += 1
        for step in steps:
            inputs = {key for output in step.batch for key in waiting.graph.inputs_of(output.key)}
            for source in {self._makers[key] for key in inputs if key in self._makers}:
                source.followers.append(step)
                step.unmet += 1
        self.ready += [step for step in steps if not step.unmet]
        return steps

    def has_room(self, fleet: Fleet, request: Resources) -> bool:
        return fleet.capacity.cover(total([request, self._asked]))

    def start_next(self, fleet: Fleet, queued: int = 0) -> tuple[Step, str | None] | None:
        """A step, and the node that it prefers. Up to `queued` steps may wait in Ray for room."""
        candidates = self.ready[:_CANDIDATES]
        has_room = cache(lambda needs: self.has_room(fleet, fleet.request(needs)))
        has_a_cpu = self._asked.cpus < fleet.capacity.cpus
        if fitting := [step for step in candidates if has_a_cpu and has_room(step.needs)]:
            step = next((s for s in fitting if self._freed in self._holders[s.task.locality]), fitting[0])
            holders = self._holders[step.task.locality]
            node = self._freed if self._freed in holders else next(reversed(holders), None)
            self.ready.remove(step)
            self.start(step, fleet.request(step.needs))
            return step, node
        limit = cache(lambda needs: max(queued, _QUEUED_FOR_AUTOSCALER * fleet.may_grow_for(needs)))
        for step in candidates if queued or fleet.autoscales else ():
            if len(self._queued) < limit(step.needs):
                self.ready.remove(step)
                self._queued.add(step)
                self.start(step, fleet.request(step.needs))
                return step, None
        return None

    def start(self, step: Step, request: Resources) -> None:
        self.running[step] = request
        step.attempts += 1
        if step not in self._queued:
            self._asked = total([request, self._asked])

    def stopped(self, step: Step, ran_on: str | None = None) -> None:
        request = self.running.pop(step)
        if step not in self._queued:
            self._asked = Resources(*map(sub, self._asked, request))
        self._queued.discard(step)
        self._freed = ran_on
        if ran_on and step.task.locality and ran_on not in self._holders[step.task.locality]:
            self._holders[step.task.locality].append(ran_on)

    def make_ready(self, step: Step) -> None:
        bisect.insort(self.ready, step, key=attrgetter("rank"))

    def made(self, step: Step, outputs: list[Output]) -> None:
        """These outputs of the step are in the cache."""
        for output in outputs:
            del self._makers[output.key]
        step.batch = [output for output in step.batch if output.key in self._makers]
        if step.batch:
            return
        for waiting in step.rounds:
            waiting.left -= 1
        for follower in step.followers:
            follower.unmet -= 1
            if not follower.unmet:
                self.make_ready(follower)

    def give_up(self, failed: Step, error: Exception) -> None:
        """Drop a step and all that needs it. Only the model that began it is told why: others try again."""
        failed.rounds[0].errors.append(error)
        dropped = [failed]
        for step in dropped:
            for waiting in step.rounds:
                waiting.left, waiting.is_whole = waiting.left - 1, False
            for output in step.batch:
                del self._makers[output.key]
            dropped += step.followers
            step.rounds, step.batch, step.followers = [], [], []
