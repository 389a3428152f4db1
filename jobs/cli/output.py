"""Printing. Users' text is printed as it is, never as markup."""

import re
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import typer
from typer.core import TyperCommand

from cluster.errors import InputError, QuantfleetError
from jobs.running.results import JobResult
from jobs.tracking.monitor import without_secrets


def printable(text: str) -> str:
    """A name from a file must not be able to drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text)


def say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        say(f"Warning: {warning}")


def format_seconds(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"


def print_table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A title that begins with `>` aligns its column right. Nothing wraps, so paths can be copied."""
    lines = [[title.lstrip(">") for title in titles]]
    lines += [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = zip(line, widths, titles, strict=True)
        padded = [cell.rjust(n) if title[0] == ">" else cell.ljust(n) for cell, n, title in cells]
        print("  ".join(padded).rstrip())


class Explained(TyperCommand):
    """A command that turns a known error into its message and exit code. It must have `--json`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given = Counter(self.make_parser(ctx).parse_args(list(args))[2])
        takes_one = (each for each in given if not (each.multiple or getattr(each, "is_flag", False)))
        ctx.meta["repeated"] = [each.opts[0] for each in takes_one if given[each] > 1]
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        try:
            if repeated := ctx.meta["repeated"]:
                raise InputError(f"{repeated[0]} is given more than once, and takes one value. Keep one.")
            return super().invoke(ctx)
        except QuantfleetError as error:
            message = without_secrets(str(error))
            if ctx.params["as_json"]:
                result = JobResult(job=None, status="failed", error=message, exit_code=error.exit_code)
                print(result.model_dump_json())
            say(f"Error: {message}")
            raise typer.Exit(error.exit_code) from None
