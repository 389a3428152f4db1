"""Plays a job's missing tasks through the runner's own schedule, with times from their work."""

import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from cluster.fleet import Fleet
from cluster.graph import Graph, Task
from cluster.outputs import Output, Ref
from cluster.schedule import Round, Schedule, Step
from jobs.estimates import rates
from jobs.estimates.work import Costs, Work
from jobs.graphs import needs
from jobs.graphs.job import JobGraph
from jobs.running.results import STAGES, Estimate, StageEstimate
from workers.stages.llama_text import WriteInLlamaCpp
from workers.stages.publish import PlaceFile
from workers.stages.write_text import WriteText

Batches = Mapping[Task, list[Output]]


class _Play:
    """Nodes are taken to keep all that they read. Prefetching is left out, so large fleets do better."""

    def __init__(self, fleet: Fleet, paces: rates.Paces, is_remote: bool, is_serial: bool) -> None:
        self._fleet, self._paces, self._is_remote, self._is_serial = fleet, paces, is_remote, is_serial
        self._schedule, self._order = Schedule(), itertools.count()
        self._held: dict[str, set[object]] = defaultdict(set)
        self.clock = self.gpu_seconds = self.moved = 0.0
        self.task_seconds: dict[str, float] = defaultdict(float)

    def _seconds(self, step: Step, node: str, work: Work) -> float:
        request, running = self._schedule.running[step], self._schedule.running.values()
        fetched = sum(size for what, size in work.reads.items() if what not in self._held[node])
        self._held[node].update(work.reads)
        self.moved += fetched + work.moved + work.stored
        sharers = (
            sum(each.gpus > 0 for each in running) / max(self._fleet.capacity.gpus, 1) if request.gpus else 1
        )
        seconds = work.seconds(
            request.cpus, fetched=fetched if self._is_remote else None, gpu_sharers=max(sharers, 1)
        )
        seconds *= self._paces.of(step.task.stage)
        self.task_seconds[step.task.stage] += seconds
        self.gpu_seconds += seconds * request.gpus
        return seconds

    def run(self, graph: Graph, batches: Batches, work: Mapping[Task, Work]) -> None:
        schedule, ending = self._schedule, list[tuple[float, int, Step, str]]()
        schedule.add(Round(graph), batches)
        while schedule.ready or ending:
            # A task that fits no node is still played, alone.
            while not (self._is_serial and ending) and (
                started := schedule.start_next(self._fleet, not ending)
            ):
                step, number = started[0], next(self._order)
                node = started[1] or str(number % max(len(self._fleet.nodes), 1))
                heapq.heappush(
                    ending, (self.clock + self._seconds(step, node, work[step.task]), number, step, node)
                )
            self.clock, _, step, node = heapq.heappop(ending)
            schedule.stopped(step, node)
            schedule.made(step, step.batch)


def _phase(task: Task, batch: list[Output]) -> int:
    """The driver waits for the source, then the model's own text, then all else, and then publishes."""
    if isinstance(batch[0], WriteText | WriteInLlamaCpp):
        return 1
    return {"ingest": 0, "calibrate": 0, "publish": 3}.get(task.stage, 2)


def _published(built: JobGraph) -> dict[str, tuple[Ref, int]]:
    """The files of weights and their sizes, by their paths in the release."""
    files = {
        f"{name}/{file.name}": (export.files[file.name], file.size)
        for name, export in built.exports.items()
        for file in export.variant.files
    }
    for export in built.exports.values():
        if projector := built.draft.plan.projector_of(export.variant):
            files[projector.file.name] = export.shared_files[projector.file.name], projector.file.size
    return files


def estimate(
    built: JobGraph, batches: Batches, fleet: Fleet, paces: rates.Paces, *, is_serial: bool
) -> Estimate:
    draft, costs, batches, graph = built.draft, Costs(built), dict(batches), Graph()
    graph.nodes = dict(draft.graph.nodes)  # Publishing joins the real graph only once the files are known.
    for path, (ref, size) in _published(built).items() if batches else ():
        copy = PlaceFile(file=ref, sha256="", size=size, destination=path)
        graph.add(copy, task := Task("publish", path, needs.COPYING))
        batches[task] = [copy]
    work = {task: costs.of(batch) for task, batch in batches.items()}
    fleet = replace(fleet, nodes=fleet.may_add or fleet.nodes, autoscales=False)
    play = _Play(fleet, paces, not draft.cache.store.is_local, is_serial)
    for phase in range(4):
        play.run(
            graph, {task: batch for task, batch in batches.items() if _phase(task, batch) == phase}, work
        )
    counts, asked = Counter(task.stage for task in batches), [task.needs for task in batches]
    stages = {
        stage: StageEstimate(
            task_seconds=round(play.task_seconds[stage], 1), is_measured=paces.is_measured(stage)
        )
        for stage in STAGES
        if counts[stage]
    }
    given = {blob for batch in batches.values() for blob in graph.blobs_of(batch)} & draft.graph.given.keys()
    return Estimate(
        seconds=round(play.clock + rates.START_SECONDS * bool(batches), 1),
        gpu_hours=round(play.gpu_seconds / 3600, 4),
        store_bytes=math.ceil(sum(each.stored for each in work.values())) + sum(blob.size for blob in given),
        store_objects=sum(each.objects for each in work.values()) + len(given),
        moved_bytes=math.ceil(play.moved),
        node_memory=max((each.memory for each in asked), default=0),
        gpu_memory=max((each.gpu_memory for each in asked), default=0),
        node_disk=max((each.disk for each in asked), default=0),
        cpus=int(fleet.capacity.cpus),
        gpus=int(fleet.capacity.gpus),
        stages=stages,
    )


def combined(estimates: Sequence[Estimate]) -> Estimate:
    """Of models that are built one after another."""
    stages: dict[str, StageEstimate] = {}
    for name in STAGES:
        if own := [each.stages[name] for each in estimates if name in each.stages]:
            seconds = sum(each.task_seconds for each in own)
            stages[name] = StageEstimate(
                task_seconds=seconds, is_measured=all(each.is_measured for each in own)
            )
    added = ("seconds", "gpu_hours", "store_bytes", "store_objects", "moved_bytes")
    fields = (name for name in Estimate.model_fields if name != "stages")
    amounts = {
        name: (sum if name in added else max)([getattr(each, name) for each in estimates]) for name in fields
    }
    return Estimate(stages=stages, **amounts)
