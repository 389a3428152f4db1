"""Runs batches of outputs as Ray tasks, and says plainly how each ended."""

import functools
import math
import os
import time
from collections.abc import Mapping, Sequence

import ray
from ray import exceptions as ray_errors
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cluster.blobs import Blobs
from cluster.cache import run_task
from cluster.embedded import WORKER_ENVIRONMENT, memory_per_gpu, ray_is_embedded
from cluster.errors import OutOfMemory, QuantfleetError, Unavailable
from cluster.fleet import DISK, Fleet, Resources
from cluster.outputs import Context, Done, Output, Result
from cluster.schedule import Step
from cluster.store import open_store

_NODES_REFRESH_SECONDS = 5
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


def _assigned_gpus() -> tuple[int, ...]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    ids = [str(gpu) for gpu in ray.get_gpu_ids()]
    return tuple(visible.split(",").index(gpu) if visible else int(gpu) for gpu in ids)


# Ray would retry out-of-memory kills without limit, and start a new process for every GPU task.
@ray.remote(max_retries=0, max_calls=0)
def _run_task(
    store_uri: str, batch: Sequence[Output], inputs: Mapping[str, Result], threads: int
) -> Done | QuantfleetError:
    context = Context(_blobs_at(store_uri), inputs, threads, _assigned_gpus())
    try:
        return run_task(batch, context, ray.get_runtime_context().get_node_id())
    except QuantfleetError as error:
        error.__context__ = error.__cause__ = None  # Their frames hold the task's tensors.
        return error.with_traceback(None)


class RayPool:
    """Ray must be running already."""

    def __init__(self, store_uri: str) -> None:
        self._store_uri, self._memory_per_gpu = store_uri, memory_per_gpu()
        self._running: dict[ray.ObjectRef, Step] = {}
        self._nodes_read_at = -math.inf

    @property
    def fleet(self) -> Fleet:
        if time.monotonic() - self._nodes_read_at > _NODES_REFRESH_SECONDS:
            alive = (node["Resources"] for node in ray.nodes() if node["Alive"])
            self._fleet = Fleet.of_cluster(alive, self._memory_per_gpu, is_fixed=ray_is_embedded())
            self._nodes_read_at = time.monotonic()
        return self._fleet

    def submit(self, step: Step, request: Resources, node: str | None, inputs: Mapping[str, Result]) -> None:
        near = NodeAffinitySchedulingStrategy(node, soft=True, _spill_on_unavailable=True) if node else None
        # Workers already have this environment, unless Ray was started by the program that calls us.
        lacking = request.gpus and not WORKER_ENVIRONMENT.items() <= os.environ.items()
        remote = _run_task.options(
            name=step.task.stage,
            num_cpus=request.cpus,
            num_gpus=request.gpus,
            memory=request.memory,
            resources={DISK: request.disk_gb} if request.disk_gb else None,
            scheduling_strategy=near or "SPREAD",
            runtime_env={"env_vars": WORKER_ENVIRONMENT} if lacking else None,
        )
        self._running[remote.remote(self._store_uri, step.batch, inputs, int(request.cpus))] = step

    def wait(self, timeout: float) -> tuple[Step, Done | Exception] | None:
        if not self._running:
            time.sleep(timeout)
            return None
        finished, _ = ray.wait(list(self._running), timeout=timeout)
        if not finished:
            return None
        step = self._running.pop(finished[0])
        try:
            return step, ray.get(finished[0])
        except ray_errors.RayTaskError as error:
            return step, TaskBug(f"`{step.task}` hit a bug.\n" + str(error).partition("\n")[2])
        except ray_errors.OutOfMemoryError:
            return step, OutOfMemory(f"`{step.task}` was killed because its node ran out of memory.")
        except _LOST as error:
            self._nodes_read_at = -math.inf
            return step, Unavailable(f"`{step.task}` lost its worker ({type(error).__name__}).")
        except ray_errors.RayError as error:
            return step, QuantfleetError(f"Ray could not run `{step.task}`: {error}")

    def cancel(self, step: Step) -> None:
        for handle in [handle for handle, each in self._running.items() if each is step]:
            ray.cancel(handle, force=True)
            del self._running[handle]
