"""Shows each stage's progress and time remaining: bars on a terminal, plain lines elsewhere."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn

from jobs.cli.output import format_seconds, printable, say
from jobs.tracking.monitor import Display
from jobs.tracking.records import JobRecord
from jobs.tracking.tally import StageRecord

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


class _Lines:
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


class _Bars:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._bars: dict[str, TaskID] = {}

    def note(self, message: str) -> None:
        self._progress.console.print(
            printable(message), markup=False, highlight=False, emoji=False, soft_wrap=True
        )

    def show(self, record: JobRecord) -> None:
        for name, stage in _active(record).items():
            if name not in self._bars:
                self._bars[name] = self._progress.add_task(name, left="")
            self._progress.update(
                self._bars[name], total=stage.planned, completed=stage.ran, left=time_left(record, stage)
            )


@contextmanager
def progress_display() -> Iterator[Display]:
    if not sys.stderr.isatty():
        yield _Lines()
        return
    columns = (
        TextColumn("{task.description}"),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[left]}"),
    )
    with Progress(
        *columns, console=Console(stderr=True), refresh_per_second=2, redirect_stdout=False
    ) as progress:
        yield _Bars(progress)
