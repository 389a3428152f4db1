"""Calls a function once on each node that has a GPU."""

import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

import ray
from ray import exceptions as ray_errors
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cluster.embedded import memory_per_gpu
from cluster.fleet import Fleet

T = TypeVar("T")


@ray.remote(num_cpus=1, num_gpus=1, max_retries=0, max_calls=1)
def _with_one_gpu(function: Callable[[], Any]) -> Any:
    os.environ["CUDA_VISIBLE_DEVICES"] = str(ray.get_gpu_ids()[0])  # Our workers start by seeing them all.
    return function()


def _places() -> dict[str, NodeAffinitySchedulingStrategy | None]:
    places: dict[str, NodeAffinitySchedulingStrategy | None] = {
        f"{node['NodeManagerHostname']} ({node['NodeID'][:12]})": NodeAffinitySchedulingStrategy(
            node["NodeID"], soft=False
        )
        for node in ray.nodes()
        if node["Alive"] and node["Resources"].get("GPU")
    }
    fleet = Fleet.of_cluster([], memory_per_gpu())
    may_get_one = any(node.gpus for node in fleet.may_add) if fleet.may_add else fleet.autoscales
    return places or ({"a new node": None} if may_get_one else {})


def on_each_gpu_node(function: Callable[[], T], limit_seconds: float) -> dict[str, T | str]:
    """By node, what it returned or why it did not. A cluster that scaled to none is asked for one."""
    deadline = time.monotonic() + limit_seconds
    calls = {
        node: _with_one_gpu.options(scheduling_strategy=place).remote(function)
        for node, place in _places().items()
    }
    outcomes: dict[str, T | str] = {}
    for node, call in calls.items():
        try:
            outcomes[node] = ray.get(call, timeout=max(deadline - time.monotonic(), 1))
        except ray_errors.GetTimeoutError:
            outcomes[node] = f"No answer came in {limit_seconds:g} s. Try again when a GPU is free there."
        except ray_errors.RayError as error:
            cause = error.cause if isinstance(error, ray_errors.RayTaskError) else error
            outcomes[node] = (
                f"The task failed with {type(cause).__name__}: {' '.join(str(cause).split())[:300]}"
            )
    return outcomes
