"""Shows progress and time remaining: bars on a terminal, plain lines elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.markup import escape
from rich.progress import (
    BarColumn,
    DownloadColumn,
    MofNCompleteColumn,
    Progress,
    TimeRemainingColumn,
)

from jobs.cli.output import format_seconds, printable, say
from jobs.running.results import STAGES
from jobs.tracking.monitor import Display
from jobs.tracking.records import JobRecord, StageRecord

_LINE_EVERY_SECONDS = 10


def outlook(record: JobRecord) -> str:
    """The models being built, and the whole job's time left."""
    left = (
        "no estimate yet"
        if record.seconds_left is None
        else f"about {format_seconds(record.seconds_left)} left"
    )
    return f"{', '.join(record.building) or record.name}: {left}"


def _active(record: JobRecord) -> dict[str, StageRecord]:
    return {name: stage for name, stage in record.stages.items() if stage.planned}


class _Lines(Display):
    def __init__(self) -> None:
        self._shown: dict[str, tuple[int, int, float]] = {}

    def note(self, message: str) -> None:
        say(message)

    def show(self, record: JobRecord) -> None:
        lines = []
        for name, stage in _active(record).items():
            ran, planned, at = self._shown.get(name, (0, 0, 0.0))
            is_done = stage.ran == stage.planned
            if stage.planned != planned or (
                stage.ran != ran and (is_done or time.monotonic() - at > _LINE_EVERY_SECONDS)
            ):
                lines.append(f"{name}: {stage.ran}/{stage.planned} tasks" + ", done" * is_done)
                self._shown[name] = (stage.ran, stage.planned, time.monotonic())
        if lines:
            say("\n".join(lines) + (f" ({outlook(record)})" if record.building else ""))


class _Bars(Display):
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._bars = {name: progress.add_task(name, left="", visible=False) for name in STAGES}
        self._whole = progress.add_task("all", left="", visible=False)

    def note(self, message: str) -> None:
        self._progress.console.out(printable(message), highlight=False)

    def show(self, record: JobRecord) -> None:
        stages = _active(record)
        for name in stages.keys() & self._bars.keys():
            self._progress.update(
                self._bars[name], total=stages[name].planned, completed=stages[name].ran, visible=True
            )
        planned, left = (
            sum(stage.planned for stage in stages.values()),
            outlook(record) if record.building else "",
        )
        self._progress.update(
            self._whole,
            total=planned,
            completed=record.tasks.ran,
            left=escape(printable(left)),
            visible=bool(stages),
        )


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
