"""Runs batches of outputs as Ray tasks, and says plainly how each ended."""

import functools
import math
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import ray
from ray import exceptions as ray_errors
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cluster import settings
from cluster.blobs import Blobs
from cluster.cache import make_outputs
from cluster.errors import InputError, OutOfMemory, QuantfleetError, Unavailable
from cluster.graph import Needs, Task
from cluster.outputs import Context, Output, Result
from cluster.sizes import format_size
from cluster.store import open_store

_NODES_REFRESH_SECONDS = 5
_LOST = (
    ray_errors.LocalRayletDiedError,
    ray_errors.NodeDiedError,
    ray_errors.ObjectLostError,
    ray_errors.TaskUnschedulableError,
    ray_errors.WorkerCrashedError,
)


@dataclass(frozen=True)
class Done:
    results: dict[str, Result]
    seconds: float
    node: str
    gpus: int


class TaskBug(Exception):
    """A task raised what it should not have. The message is the worker's traceback."""


@functools.cache
def _blobs_at(store_uri: str) -> Blobs:
    return Blobs(open_store(store_uri))


def _assigned_gpus() -> tuple[int, ...]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    ids = [str(gpu) for gpu in ray.get_gpu_ids()]
    return tuple(visible.split(",").index(gpu) if visible else int(gpu) for gpu in ids)


# Ray would retry out-of-memory kills without limit, and start a new process for every GPU task.
@ray.remote(max_retries=0, max_calls=0)
def _run_task(
    store_uri: str, batch: Sequence[Output], inputs: Mapping[str, Result], threads: int
) -> Done | QuantfleetError:
    started = time.perf_counter()
    gpus = _assigned_gpus()
    try:
        results = make_outputs(batch, Context(_blobs_at(store_uri), inputs, threads, gpus))
    except QuantfleetError as error:
        return error
    return Done(results, time.perf_counter() - started, ray.get_runtime_context().get_node_id(), len(gpus))


def gpu_share(gpu_memory: int, per_gpu: int) -> float:
    """Quarters or halves of one GPU, which pack without gaps, or whole GPUs."""
    if gpu_memory == 0:
        return 0
    share = gpu_memory / per_gpu
    return next((step for step in (0.25, 0.5) if share <= step), math.ceil(share))


class RayPool:
    """Ray must be running already."""

    def __init__(self, store_uri: str) -> None:
        self._store_uri = store_uri
        self._autoscales = settings.flag("QUANTFLEET_AUTOSCALES")
        self._gpu_memory = settings.size("QUANTFLEET_GPU_MEMORY", "24GB")
        self._running: dict[ray.ObjectRef, Task] = {}
        self._last_node: dict[str, str] = {}
        self._nodes: list[dict[str, float]] = []
        self._nodes_read_at = -math.inf

    def _workers(self) -> list[dict[str, float]]:
        if time.monotonic() - self._nodes_read_at > _NODES_REFRESH_SECONDS:
            self._nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
            self._nodes_read_at = time.monotonic()
        return [node for node in self._nodes if node.get("CPU", 0) >= 1]

    def _fitting(self, needs: Needs) -> list[dict[str, float]]:
        gpus = gpu_share(needs.gpu_memory, self._gpu_memory)
        return [n for n in self._workers() if n.get("GPU", 0) >= gpus and n.get("memory", 0) >= needs.memory]

    def check_fits(self, task: Task) -> None:
        """Ray would leave a request that no node can meet pending for ever."""
        if self._autoscales or self._fitting(task.needs):
            return
        nodes = {
            f"{node.get('GPU', 0):g} GPUs and {format_size(node.get('memory', 0))}"
            for node in self._workers()
        }
        raise InputError(
            f"No node can run `{task}`: it needs {gpu_share(task.needs.gpu_memory, self._gpu_memory):g} GPUs "
            f"and {format_size(task.needs.memory)} of memory, and the nodes with CPUs have "
            f"{'; '.join(sorted(nodes)) or 'not joined'}. {task.needs.way_out} "
            "If the cluster adds nodes on demand, set QUANTFLEET_AUTOSCALES=1 on its head."
        )

    @property
    def running(self) -> list[Task]:
        return list(self._running.values())

    def has_room(self) -> bool:
        """Enough waits in Ray's queue to keep workers busy and an autoscaler growing, and no more."""
        cpus = sum(node["CPU"] for node in self._workers())
        return len(self._running) < max(2 * cpus, 32 if self._autoscales else 2)

    def submit(self, task: Task, needs: Needs, batch: Sequence[Output], inputs: Mapping[str, Result]) -> None:
        fitting = self._fitting(needs)
        if not fitting and self._fitting(task.needs):
            needs = task.needs  # No node has the extra memory of a second try.
        gpus = gpu_share(needs.gpu_memory, self._gpu_memory)
        cpus = int(min([needs.cpus, *(node["CPU"] for node in fitting)]))
        strategy: str | NodeAffinitySchedulingStrategy = "DEFAULT"
        if task.locality in self._last_node and len(fitting) > 1:
            node = self._last_node[task.locality]
            strategy = NodeAffinitySchedulingStrategy(node, soft=True, _spill_on_unavailable=True)
        # Ray keeps a queue for each distinct request, so round memory to few values.
        memory = needs.memory // 2**28 * 2**28
        remote = _run_task.options(
            name=task.stage, num_cpus=cpus, num_gpus=gpus, memory=memory, scheduling_strategy=strategy
        )
        self._running[remote.remote(self._store_uri, batch, inputs, cpus)] = task

    def wait(self, timeout: float) -> tuple[Task, Done | Exception] | None:
        finished, _ = ray.wait(list(self._running), timeout=timeout)
        if not finished:
            return None
        task = self._running.pop(finished[0])
        outcome: Done | Exception
        try:
            outcome = ray.get(finished[0])
        except ray_errors.RayTaskError as error:
            outcome = TaskBug(f"`{task}` hit a bug.\n" + str(error).partition("\n")[2])
        except ray_errors.OutOfMemoryError:
            outcome = OutOfMemory(f"`{task}` was killed because its node ran out of memory.")
        except _LOST as error:
            outcome = Unavailable(f"`{task}` lost its worker ({type(error).__name__}).")
        if isinstance(outcome, Done) and task.locality:
            self._last_node[task.locality] = outcome.node
        return task, outcome

    def cancel_all(self) -> None:
        for handle in self._running:
            ray.cancel(handle, force=True)
        self._running.clear()
