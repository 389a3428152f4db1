"""Counts a job's tasks for each stage, and works out how long the rest will take."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean

from cluster.graph import Task
from cluster.outputs import Done, Output
from jobs.estimates.rates import Paces
from jobs.running.results import STAGES
from jobs.tracking.records import StageRecord

Price = Callable[[Task, list[Output]], float]  # The seconds that the assumed rates give a task.


@dataclass
class Outlook:
    """One model's estimate, in seconds of tasks at the assumed rates."""

    unplanned: dict[str, float]  # By stage: for tasks whose keys are not known yet.
    at_once: float  # How many tasks run side by side, on average.


class Tally:
    def __init__(self) -> None:
        self.paces = Paces()  # The driver starts it from the store's earlier jobs.
        self.unbegun = 0  # Models of a nightly.
        self.prices: dict[str, Price] = {}  # By each model that is being built.
        self._outlooks: dict[str, Outlook] = {}
        self._totals: list[float] = []  # The seconds that each model was expected to take.
        self._found: set[Task] = set()  # In the cache, though perhaps this job put them there.
        self._planned: set[Task] = set()
        self._pending: dict[Task, float] = {}
        # A task may run again in a later draft, for other outputs.
        self._done: dict[str, list[tuple[float, str, int, float]]] = defaultdict(list)

    def expect(self, model: str, outlook: Outlook) -> None:
        self._outlooks[model] = outlook
        self._totals.append(
            sum(self.paces.of(s) * each for s, each in outlook.unplanned.items()) / outlook.at_once
        )

    def know(self, model: str, tasks: Iterable[Task], missing: Container[Task]) -> None:
        """The model's whole graph, which now holds no estimates."""
        self._found.update(task for task in tasks if task not in missing)
        if outlook := self._outlooks.get(model):
            outlook.unplanned = {"publish": outlook.unplanned.get("publish", 0)}

    def end(self, model: str) -> None:
        self.prices.pop(model, None)
        self._outlooks.pop(model, None)

    def plan(self, batches: Mapping[Task, list[Output]]) -> None:
        self._planned.update(batches)
        for task, batch in batches.items():
            self._pending[task] = seconds = self.prices[task.model](task, batch)
            if outlook := self._outlooks.get(task.model):
                outlook.unplanned[task.stage] = max(outlook.unplanned.get(task.stage, 0) - seconds, 0)

    def finish(self, task: Task, done: Done) -> None:
        self.paces.add(task.stage, done.seconds, expected := self._pending.pop(task, 0))
        self._done[task.stage].append((done.seconds, done.node[:12], done.gpus, expected))

    def stages(self) -> dict[str, StageRecord]:
        pending = Counter(task.stage for task in self._pending)
        cached = Counter(task.stage for task in self._found - self._planned)
        records = {}
        for stage in (stage for stage in STAGES if pending[stage] or cached[stage] or self._done[stage]):
            seconds, nodes, gpus, expected = (
                zip(*self._done[stage], strict=True) if self._done[stage] else [()] * 4
            )
            records[stage] = StageRecord(
                planned=pending[stage] + len(seconds),
                ran=len(seconds),
                cached=cached[stage],
                task_seconds=round(sum(seconds), 3),
                expected_seconds=round(sum(expected), 3),
                gpu_tasks=sum(count > 0 for count in gpus),
                nodes=sorted(set(nodes)),
            )
        return records

    def seconds_left(self) -> float | None:
        """A model that has not begun is taken to be like the mean of those that have."""
        if not self._outlooks:
            return None
        ahead = [(t.model, t.stage, each) for t, each in self._pending.items() if t.model in self._outlooks]
        ahead += [(model, *each) for model, own in self._outlooks.items() for each in own.unplanned.items()]
        left = sum(
            self.paces.of(stage) * each / self._outlooks[model].at_once for model, stage, each in ahead
        )
        return round(left + self.unbegun * fmean(self._totals), 1)
