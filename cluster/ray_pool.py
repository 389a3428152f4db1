"""Runs batches of outputs as Ray tasks, and says plainly how each ended."""

import functools
import math
import os
import time
from collections.abc import Mapping, Sequence

import ray
from ray import exceptions as ray_errors
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cluster import settings
from cluster.blobs import Blobs
from cluster.cache import make_outputs
from cluster.embedded import WORKER_ENVIRONMENT, memory_per_gpu
from cluster.errors import InputError, OutOfMemory, QuantfleetError, Unavailable
from cluster.graph import Needs, Task
from cluster.memory import release_free_memory
from cluster.outputs import Context, Done, Output, Result
from cluster.placement import Assignment, Placement, Resources
from cluster.sizes import format_size
from cluster.store import open_store

_NODES_REFRESH_SECONDS = 5
_QUEUED_FOR_AUTOSCALER = 32
_LOST = (
    ray_errors.LocalRayletDiedError,
    ray_errors.NodeDiedError,
    ray_errors.ObjectLostError,
    ray_errors.TaskUnschedulableError,
    ray_errors.WorkerCrashedError,
)


class TaskBug(Exception):
    """A task raised what it should not have. The message is the worker's traceback."""


@functools.cache
def _blobs_at(store_uri: str) -> Blobs:
    return Blobs(open_store(store_uri))


@functools.cache
def _stay_alive() -> ray.ObjectRef:
    """Ray ends a spare worker after a second idle, and the next pays for importing torch and starting CUDA.

    It spares one that owns an object, until the job ends.
    """
    return ray.put(None)


def _resources(node: Mapping[str, float]) -> Resources:
    return Resources(node.get("CPU", 0), node.get("GPU", 0), node.get("memory", 0))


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
    _stay_alive()
    try:
        results = make_outputs(batch, Context(_blobs_at(store_uri), inputs, threads, gpus))
    except QuantfleetError as error:
        error.__context__ = error.__cause__ = None  # Their frames hold the task's tensors.
        return error.with_traceback(None)
    finally:
        release_free_memory()
    return Done(results, time.perf_counter() - started, ray.get_runtime_context().get_node_id(), len(gpus))


class RayPool:
    """Ray must be running already."""

    def __init__(self, store_uri: str) -> None:
        self._store_uri = store_uri
        self._autoscales = settings.flag("QUANTFLEET_AUTOSCALES")
        self._placement = Placement(memory_per_gpu())
        self._running: dict[ray.ObjectRef, Assignment] = {}
        self._queued = 0
        self._nodes_read_at = -math.inf

    @property
    def placement(self) -> Placement:
        if time.monotonic() - self._nodes_read_at > _NODES_REFRESH_SECONDS:
            alive = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
            self._placement.set_nodes({name: _resources(node) for name, node in alive.items()})
            self._nodes_read_at = time.monotonic()
        return self._placement

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    def check_fits(self, task: Task) -> None:
        """Ray would leave a request that no node can meet pending for ever."""
        if self.placement.outgrows_a_gpu(task.needs):
            raise InputError(
                f"No node can run `{task}`: it needs {format_size(task.needs.gpu_memory)} on one GPU, and "
                f"each is taken to have {format_size(memory_per_gpu())}. If they have more, set "
                "QUANTFLEET_GPU_MEMORY on the head. Otherwise set QUANTFLEET_DEVICE=cpu."
            )
        if self._autoscales or self.placement.could_run(task.needs):
            return

        def describe(resources: Resources) -> str:
            return f"{resources.gpus:g} GPUs and {format_size(resources.memory)} of memory"

        nodes = "; ".join(sorted({describe(node) for node in self.placement.nodes.values()}))
        raise InputError(
            f"No node can run `{task}`: it needs {describe(self.placement.request(task.needs))}, and "
            f"{f'the nodes have {nodes}' if nodes else 'no node has CPUs'}. {task.needs.way_out} "
            "On the head, set QUANTFLEET_GPU_MEMORY to the size of one GPU, and QUANTFLEET_AUTOSCALES=1 if "
            "the cluster adds nodes on demand."
        )

    def choose(self, ready: Sequence[tuple[Task, Needs]]) -> Assignment | None:
        assignment = self.placement.choose(ready)
        if assignment is None and ready and self._autoscales and self._queued < _QUEUED_FOR_AUTOSCALER:
            return Assignment(ready[0][0], self.placement.request(ready[0][1]), None)
        return assignment

    def submit(self, assignment: Assignment, batch: Sequence[Output], inputs: Mapping[str, Result]) -> None:
        task, (cpus, gpus, memory), node = assignment
        near = NodeAffinitySchedulingStrategy(node, soft=True, _spill_on_unavailable=True) if node else None
        # Workers already have this environment, unless Ray was started by the program that calls us.
        lacking = gpus and not WORKER_ENVIRONMENT.items() <= os.environ.items()
        remote = _run_task.options(
            name=task.stage,
            num_cpus=cpus,
            num_gpus=gpus,
            memory=memory,
            scheduling_strategy=near or "DEFAULT",
            runtime_env={"env_vars": WORKER_ENVIRONMENT} if lacking else None,
        )
        self._running[remote.remote(self._store_uri, batch, inputs, int(cpus))] = assignment
        self._placement.started(assignment)
        self._queued += node is None

    def _forget(self, handle: ray.ObjectRef, ran_on: str | None = None) -> None:
        assignment = self._running.pop(handle)
        self._placement.ended(assignment, ran_on)
        self._queued -= assignment.node is None

    def running(self) -> list[Task]:
        return [assignment.task for assignment in self._running.values()]

    def wait(self, timeout: float) -> tuple[Task, Done | Exception] | None:
        if not self._running:
            time.sleep(timeout)
            return None
        finished, _ = ray.wait(list(self._running), timeout=timeout)
        if not finished:
            return None
        task = self._running[finished[0]].task
        outcome: Done | Exception
        try:
            outcome = ray.get(finished[0])
        except ray_errors.RayTaskError as error:
            outcome = TaskBug(f"`{task}` hit a bug.\n" + str(error).partition("\n")[2])
        except ray_errors.OutOfMemoryError:
            outcome = OutOfMemory(f"`{task}` was killed because its node ran out of memory.")
        except _LOST as error:
            outcome = Unavailable(f"`{task}` lost its worker ({type(error).__name__}).")
            self._nodes_read_at = -math.inf
        self._forget(finished[0], outcome.node if isinstance(outcome, Done) else None)
        return task, outcome

    def cancel_all(self) -> None:
        for handle in list(self._running):
            ray.cancel(handle, force=True)
            self._forget(handle)
