"""When memory is given back: a worker must not hold on to the peak of its last task."""

import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# Only glibc has it, and only glibc keeps large freed arrays in its heap.
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release_free_memory() -> None:
    """Give back what is free already. It walks no Python objects, so it may run between a task's steps."""
    if _trim:
        _trim(0)


def release_task_memory() -> None:
    """For the end of a task: also give the GPU's memory back to the other tasks that share it."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        gc.collect()  # A skeleton's modules refer to each other, and a failed task's frames hold its tensors.
        torch.cuda.empty_cache()
    release_free_memory()


@contextmanager
def without_collecting() -> Iterator[None]:
    """For building millions of objects that all stay. Collecting would take a sixth of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.freeze()  # These two file them as old, or each young generation would search them all.
            gc.unfreeze()
            gc.enable()
