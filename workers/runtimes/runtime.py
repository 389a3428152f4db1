"""An installed runtime, and its processes: each has a log, and ends when this process does."""

import os
import re
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from cluster.errors import InputError

_WITHHELD = (
    # A runtime reads local files, so neither it nor a recipe's plugin has any use for credentials.
    *("AWS_", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "RAY_", "QUANTFLEET_"),
    # These would put the worker's packages before the runtime's own.
    *("PYTHONPATH", "PYTHONHOME"),
    # bin/setup-vllm leaves compiling to the first run, which must be able to keep the result.
    "PYTHONDONTWRITEBYTECODE",
)
# Leads the child's process group, and ends it when its input closes. So a worker that is killed
# outright leaves no server holding a GPU, and the group's id cannot pass to a stranger meanwhile.
_WATCHER = ("/bin/sh", "-c", "read -r _; kill -s KILL 0")
_GRACE_SECONDS = 10
_DECORATION = re.compile(r"\x1b\[[0-9;]*m|^\(\w+ pid=\d+\) |(?<=ERROR) [\d-]+ [\d:]+ \[\S+\]")
_CAUSE = re.compile(r"\b\w*(Error|Exception): |\berror\b.*:|\bfailed to\b|GGML_ASSERT|\bwhat\(\):")


@dataclass(frozen=True)
class Runtime:
    name: str
    version: str
    program: Path


def ask(command: Sequence[str | Path], advice: str) -> str:
    """Return all that a short command prints. If it fails, a setting is wrong, and `advice` says which."""
    try:
        done = subprocess.run(
            command,
            env=child_environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=60,
        )
    except OSError as error:
        raise InputError(f"{command[0]} cannot be run: {error.strerror}. {advice}") from None
    except subprocess.TimeoutExpired:
        raise InputError(f"{command[0]} gave no answer in a minute. {advice}") from None
    if done.returncode:
        cause = done.stdout.strip().rpartition("\n")[2] or f"exit code {done.returncode}"
        raise InputError(f"{command[0]} is not usable: {cause.rstrip('.')}. {advice}")
    return done.stdout


def child_environment(gpus: Sequence[int] = ()) -> dict[str, str]:
    """`gpus` are CUDA indices as this process sees them. The child sees those GPUs and no other."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_WITHHELD)}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    chosen = [visible.split(",")[index] if visible else str(index) for index in gpus]
    return environment | {"CUDA_VISIBLE_DEVICES": ",".join(chosen)}


@dataclass(frozen=True)
class Child:
    process: subprocess.Popen[bytes]
    log_path: Path

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def ending(self) -> str:
        code = self.process.wait()
        if code < 0:
            return f"was ended by a signal ({signal.strsignal(-code)})"
        return f"exited with code {code}"

    def log_tail(self) -> str:
        """The log's last six lines, preceded by up to six earlier ones that look like errors."""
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
