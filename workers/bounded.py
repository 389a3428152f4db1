"""Runs templates, patterns and unpacking, whose cost a user's input decides, where they can be stopped."""

import gc
import os
import signal
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import NoReturn, TypeVar

import psutil

from cluster.sizes import format_size

T = TypeVar("T")
MAX_CPU_SECONDS = 1
MAX_MEMORY = 2**29  # Beyond what this process holds.
_LOOK_SECONDS = 0.02
_STUCK_SECONDS = 120  # A process that waits uses no CPU time.


class OverLimit(ValueError):
    """The message follows a subject, as in "the pattern takes more than"."""


def _produce(items: Iterable[object], pipe: Connection) -> NoReturn:
    gc.freeze()  # Searching the parent's objects for garbage would use up the time.
    try:
        for item in items:
            pipe.send((False, item))
        pipe.send((True, None))
    except Exception as error:
        pipe.send((True, error))
    finally:
        os._exit(0)  # The parent's exit handlers and buffers are not this copy's to run.


def bounded(
    items: Iterable[T], seconds_each: float = 0, memory: int = MAX_MEMORY, extra_seconds: float = 0
) -> Iterator[T]:
    """Yield a lazy iterable's items, or raise what it raises. Each item earns it `seconds_each` more.

    A forked copy of this process computes them, so it needs no imports, and changes nothing here.
    """
    too_large = OverLimit(f"takes more than the limit of {format_size(memory)} of memory")
    seconds, (reader, writer) = MAX_CPU_SECONDS + extra_seconds, Pipe(duplex=False)
    held = psutil.Process().memory_info().rss
    with warnings.catch_warnings(action="ignore"):  # About threads, whose locks the copy does not need.
        if (pid := os.fork()) == 0:
            reader.close()
            _produce(items, writer)
    writer.close()
    try:
        child, heard = psutil.Process(pid), time.monotonic()
        looked = heard
        while True:
            if reader.poll(_LOOK_SECONDS):
                is_last, value = reader.recv()
                if is_last and value:
                    raise too_large if isinstance(value, MemoryError) else value
                if is_last:
                    return
                yield value
                seconds, heard = seconds + seconds_each, time.monotonic()
            if time.monotonic() - looked >= _LOOK_SECONDS:
                looked = time.monotonic()
                with suppress(psutil.NoSuchProcess):  # It has ended, and its last items wait in the pipe.
                    if child.memory_info().rss - held > memory:
                        raise too_large
                    if sum(child.cpu_times()[:2]) > seconds or looked - heard > _STUCK_SECONDS:
                        raise OverLimit(f"takes more than the limit of {seconds:.0f} s of CPU time")
    except EOFError:  # The system killed it, or a library aborted when it could not allocate.
        raise too_large from None
    finally:
        reader.close()
        with suppress(ProcessLookupError, ChildProcessError):  # A program may have its children reaped.
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
