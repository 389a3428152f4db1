"""The command line. Results go to stdout; progress, warnings and errors to stderr."""

import atexit
import gc
import io
import signal
import sys
from typing import Annotated

import typer
from typer import Option

from jobs.cli import inspect, maintain, releases, submit
from jobs.running.submission import our_version

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.add_typer(submit.app, name="submit")
app.add_typer(inspect.app)
app.add_typer(releases.app, name="releases")
app.add_typer(maintain.app)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"quantfleet {our_version()}")
        raise typer.Exit


_VERSION = Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")


@app.callback()
def _options(version: Annotated[bool, _VERSION] = False) -> None:
    """Build, measure and publish quantized language models.

    Exit codes: 0 done, 1 failed, 2 bad input, 3 a gate refused the release.
    """


def main() -> None:
    from huggingface_hub.utils import disable_progress_bars, logging

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # Cron often has an ASCII locale.
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Schedulers stop a job as Ctrl-C does.
    disable_progress_bars()
    logging.set_verbosity_error()
    atexit.register(gc.freeze)  # Or Python searches torch and a large plan for garbage as it exits.
    app()
