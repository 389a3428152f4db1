"""The nodes that a job has or could have, and what a task asks Ray for on them."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from pydantic import ByteSize, Field, TypeAdapter, ValidationError

from cluster import settings
from cluster.documents import Value, describe_invalid
from cluster.errors import InputError
from cluster.graph import Needs, Task
from cluster.sizes import format_size

DISK = "disk_gb"  # A custom resource of Ray's. Where nodes declare it, tasks ask for it.
CUDA_CONTEXT = 2**29
_MEMORY_STEP = 2**28  # Ray keeps a queue for each distinct request, so there should be few.
_SHARES = (0, 0.25, 0.5)  # Of one GPU. They pack without gaps.


class Resources(NamedTuple):
    cpus: float = 0
    gpus: float = 0
    memory: float = 0
    disk_gb: float = 0

    @classmethod
    def of_ray(cls, node: Mapping[str, float]) -> "Resources":
        return cls(*(node.get(name, 0) for name in ("CPU", "GPU", "memory", DISK)))

    def cover(self, request: "Resources") -> bool:
        return all(mine >= theirs for mine, theirs in zip(self, request, strict=True))

    def __str__(self) -> str:
        disk = f", {self.disk_gb:g} GB of disk" if self.disk_gb else ""
        return f"{self.gpus:g} GPUs{disk} and {format_size(self.memory)} of memory"


def total(resources: Iterable[Resources]) -> Resources:
    return Resources(*map(sum, zip(*resources, strict=True)))


class NodeType(Value):
    cpus: int = Field(ge=1)
    gpus: int = Field(default=0, ge=0)
    memory: ByteSize = Field(ge=2**30)
    disk_gb: int = Field(default=0, ge=0)
    most: int = Field(default=1, ge=1)  # How many such nodes there may be. Only estimates use it.


def node_types() -> tuple[Resources, ...]:
    """Every node that an autoscaler may add. Ray does not tell a driver, so the head's settings do."""
    try:
        types = TypeAdapter(list[NodeType]).validate_json(os.environ.get("QUANTFLEET_NODE_TYPES") or "[]")
    except ValidationError as error:
        raise InputError(
            f"QUANTFLEET_NODE_TYPES is wrong ({describe_invalid(error)}). "
            'Write a JSON list such as [{"cpus": 8, "gpus": 1, "memory": "48GiB"}].'
        ) from None
    return tuple(Resources(t.cpus, t.gpus, int(t.memory), t.disk_gb) for t in types for _ in range(t.most))


@dataclass(frozen=True)
class Fleet:
    nodes: tuple[Resources, ...]
    memory_per_gpu: int
    may_add: tuple[Resources, ...] = ()
    autoscales: bool = False  # Without `may_add`, it is trusted to add whatever is asked for.

    @classmethod
    def of_cluster(
        cls, nodes: Iterable[Mapping[str, float]], memory_per_gpu: int, *, is_fixed: bool = False
    ) -> "Fleet":
        workers = tuple(node for node in map(Resources.of_ray, nodes) if node.cpus >= 1)
        if is_fixed:
            return cls(workers, memory_per_gpu)
        types = node_types()
        return cls(workers, memory_per_gpu, types, bool(types) or settings.flag("QUANTFLEET_AUTOSCALES"))

    @cached_property
    def capacity(self) -> Resources:
        return total(self.nodes)

    @cached_property
    def _kinds(self) -> set[Resources]:
        return {*self.nodes, *self.may_add}

    @cached_property
    def _requests(self) -> dict[Needs, Resources]:
        return {}

    def _gpu_share(self, gpu_memory: int) -> float:
        # Ray gives a worker any GPU of its node, and the worker keeps a context on each that it has used.
        workers = max((node.gpus for node in self._kinds), default=1) / _SHARES[1]
        room = max(self.memory_per_gpu - workers * CUDA_CONTEXT, 0)
        whole = math.ceil(gpu_memory / self.memory_per_gpu)
        return next((share for share in _SHARES if gpu_memory <= share * room), whole)

    def request(self, needs: Needs) -> Resources:
        if needs not in self._requests:
            disk = math.ceil(needs.disk / 10**9) if any(node.disk_gb for node in self._kinds) else 0
            memory = needs.memory // _MEMORY_STEP * _MEMORY_STEP
            least = Resources(1, self._gpu_share(needs.gpu_memory), memory, disk)
            cpus = max((int(node.cpus) for node in self._kinds if node.cover(least)), default=needs.cpus)
            self._requests[needs] = least._replace(cpus=min(needs.cpus, cpus))
        return self._requests[needs]

    def may_grow_for(self, needs: Needs) -> bool:
        request = self.request(needs)
        now, most = (sum(node.cover(request) for node in nodes) for nodes in (self.nodes, self.may_add))
        return self.autoscales and (now < most or not self.may_add)

    def _outgrows_a_gpu(self, needs: Needs) -> bool:
        return needs.gpu_memory > self.memory_per_gpu and not needs.spans_gpus

    def could_run(self, needs: Needs) -> bool:
        return not self._outgrows_a_gpu(needs) and any(
            node.cover(self.request(needs)) for node in self._kinds
        )

    def refusal(self, task: Task) -> str | None:
        """Why the task could never start. Ray would leave it pending for ever."""
        if self._outgrows_a_gpu(task.needs):
            return (
                f"No node can run `{task}`: it needs {format_size(task.needs.gpu_memory)} on one GPU, and "
                f"each is taken to have {format_size(self.memory_per_gpu)}. If they have more, set "
                "QUANTFLEET_GPU_MEMORY on the head. Otherwise set QUANTFLEET_DEVICE=cpu."
            )
        if self.could_run(task.needs) or (self.autoscales and not self.may_add):
            return None
        nodes = "; ".join(sorted(set(map(str, self._kinds))))
        return (
            f"No node can run `{task}`: it needs {self.request(task.needs)}, and "
            f"{f'the nodes have {nodes}' if nodes else 'no node has CPUs'}. {task.needs.way_out} "
            "On the head, set QUANTFLEET_GPU_MEMORY to the size of one GPU, and QUANTFLEET_NODE_TYPES if "
            "the cluster adds nodes on demand."
        )
