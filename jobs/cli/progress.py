"""Shows progress and time remaining: bars on a terminal, plain lines elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    DownloadColumn,
    MofNCompleteColumn,
    Progress,
    TaskID,
    TimeRemainingColumn,
)

from jobs.cli.output import format_seconds, printable, say
from jobs.tracking.monitor import Display
from jobs.tracking.records import JobRecord, StageRecord

_LINE_EVERY_SECONDS = 10


def time_left(record: JobRecord, stage: StageRecord) -> str:
    """From the stage's mean task so far, and how many tasks the job has been running at once."""
    left = stage.planned - stage.ran
    if not left:
        return "done"
    if not stage.ran:
        return "no estimate yet"
    at_once = sum(each.task_seconds for each in record.stages.values()) / max(record.seconds, 1)
    return f"about {format_seconds(stage.task_seconds / stage.ran * left / min(max(at_once, 1), left))} left"


def _active(record: JobRecord) -> dict[str, StageRecord]:
    return {name: stage for name, stage in record.stages.items() if stage.planned}


class _Lines(Display):
    def __init__(self) -> None:
        self._shown: dict[str, tuple[int, int, float]] = {}

    def note(self, message: str) -> None:
        say(message)

    def show(self, record: JobRecord) -> None:
        for name, stage in _active(record).items():
            ran, planned, at = self._shown.get(name, (0, 0, 0.0))
            is_due = stage.ran == stage.planned or time.monotonic() - at > _LINE_EVERY_SECONDS
            if stage.planned != planned or (stage.ran != ran and is_due):
                say(f"{name}: {stage.ran}/{stage.planned} tasks, {time_left(record, stage)}")
                self._shown[name] = (stage.ran, stage.planned, time.monotonic())


class _Bars(Display):
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._bars: dict[str, TaskID] = {}

    def note(self, message: str) -> None:
        self._progress.console.out(printable(message), highlight=False)

    def show(self, record: JobRecord) -> None:
        for name, stage in _active(record).items():
            if name not in self._bars:
                self._bars[name] = self._progress.add_task(name, left="")
            left = time_left(record, stage)
            self._progress.update(self._bars[name], total=stage.planned, completed=stage.ran, left=left)


@contextmanager
def progress_display() -> Iterator[Display]:
    if not sys.stderr.isatty():
        yield _Lines()
        return
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), "{task.fields[left]}")
    console = Console(stderr=True)
    with Progress(*columns, console=console, refresh_per_second=2, redirect_stdout=False) as bars:
        yield _Bars(bars)


@contextmanager
def byte_progress(title: str) -> Iterator[Callable[[int, int], None]]:
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    columns = (title, BarColumn(), DownloadColumn(binary_units=True), TimeRemainingColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bars:
        bar = bars.add_task(title, total=None)
        yield lambda done, total: bars.update(bar, completed=done, total=total)
