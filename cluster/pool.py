"""Where tasks run: the interface, and the pool that is just this process."""

import os
from collections import deque
from collections.abc import Mapping
from typing import Protocol

import psutil

from cluster.blobs import Blobs
from cluster.cache import run_task
from cluster.embedded import machine_gpus, memory_per_gpu
from cluster.fleet import Fleet, Resources
from cluster.outputs import Context, Done, Result
from cluster.schedule import Step
from cluster.store import Store

INLINE = "inline"  # As an address.


class Pool(Protocol):
    @property
    def fleet(self) -> Fleet: ...

    def submit(self, step: Step, request: Resources, node: str | None, inputs: Mapping[str, Result]) -> None:
        """`node` is a preference."""

    def wait(self, timeout: float) -> tuple[Step, Done | Exception] | None: ...

    def cancel(self, step: Step) -> None: ...


def is_inline(address: str | None) -> bool:
    return (address or "").strip().lower() == INLINE


def this_machine() -> Fleet:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return Fleet((Resources(cpus, len(machine_gpus()), psutil.virtual_memory().total),), memory_per_gpu())


class InlinePool:
    """Runs tasks one after another in the calling thread, and never imports Ray."""

    def __init__(self, store: Store) -> None:
        self.fleet, self._blobs = this_machine(), Blobs(store)
        self._queue = deque[tuple[Step, Context]]()

    def submit(self, step: Step, request: Resources, node: str | None, inputs: Mapping[str, Result]) -> None:
        gpus = tuple(range(int(max(request.gpus, 1)))) if request.gpus else ()
        self._queue.append((step, Context(self._blobs, inputs, int(request.cpus), gpus)))

    def wait(self, timeout: float) -> tuple[Step, Done | Exception]:
        step, context = self._queue.popleft()
        try:
            return step, run_task(step.batch, context, INLINE)
        except Exception as error:
            return step, error

    def cancel(self, step: Step) -> None:
        self._queue = deque(each for each in self._queue if each[0] is not step)
