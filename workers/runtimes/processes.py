"""A child process with a log, which ends with all its descendants however this process ends."""

import os
import re
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from cluster.errors import InputError

# Leads the child's process group, and ends it when its input closes. So a worker that is killed
# outright leaves no server holding a GPU, and the group's id cannot pass to a stranger meanwhile.
_WATCHER = ("/bin/sh", "-c", "read -r _; kill -s KILL 0")
_GRACE_SECONDS = 10
_DECORATION = re.compile(r"\x1b\[[0-9;]*m|^\(\w+ pid=\d+\) |(?<=ERROR) [\d-]+ [\d:]+ \[\S+\]")
_CAUSE = re.compile(r"\b\w*(Error|Exception): |\berror\b.*:|\bfailed to\b|GGML_ASSERT|\bwhat\(\):")


@dataclass(frozen=True)
class Child:
    process: subprocess.Popen[bytes]
    log_path: Path

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def ending(self) -> str:
        code = self.process.wait()
        return (
            f"exited with code {code}" if code >= 0 else f"was ended by a signal ({signal.strsignal(-code)})"
        )

    def last_words(self) -> str:
        """The log's last lines, after the last of the earlier ones that name a cause."""
        plain = (_DECORATION.sub("", line).rstrip()[:400] for line in self.log().splitlines())
        # Indented lines are the frames of tracebacks, which would crowd out the rest.
        lines = [line for line in plain if line and not re.match(r"(ERROR)?(\s\s|\s*$)", line)]
        causes = list(dict.fromkeys(line for line in lines[:-6] if _CAUSE.search(line)))
        return "\n".join(f"  {line}" for line in causes[-6:] + lines[-6:]) or "  (It printed nothing.)"


@contextmanager
def running(command: Sequence[str | Path], environment: Mapping[str, str], scratch: Path) -> Iterator[Child]:
    log_path = scratch / "log"
    with subprocess.Popen(_WATCHER, stdin=subprocess.PIPE, process_group=0) as watcher:
        try:
            with log_path.open("wb") as log:
                process = subprocess.Popen(
                    command,
                    env=environment,
                    cwd=scratch,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    process_group=watcher.pid,
                )
        except OSError as error:
            raise InputError(f"{command[0]} cannot be run: {error.strerror}.") from None
        try:
            yield Child(process, log_path)
        finally:
            process.terminate()  # A server that is asked first frees its shared memory.
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
            with suppress(ProcessLookupError):
                os.killpg(watcher.pid, signal.SIGKILL)
            process.wait()
