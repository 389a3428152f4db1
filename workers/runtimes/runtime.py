"""An installed runtime, and the environment that its processes get."""

import os
import subprocess
from collections.abc import Sequence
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


@dataclass(frozen=True)
class Runtime:
    name: str
    version: str
    program: Path


def ask(command: Sequence[str | Path], way_out: str) -> str:
    """Return all that a short command prints. If it fails, a setting is wrong, and `way_out` says which."""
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
        raise InputError(f"{command[0]} cannot be run: {error.strerror}. {way_out}") from None
    except subprocess.TimeoutExpired:
        raise InputError(f"{command[0]} gave no answer in a minute. {way_out}") from None
    if done.returncode:
        cause = done.stdout.strip().rpartition("\n")[2] or f"exit code {done.returncode}"
        raise InputError(f"{command[0]} is not usable: {cause.rstrip('.')}. {way_out}")
    return done.stdout


def child_environment(gpus: Sequence[int] = ()) -> dict[str, str]:
    """`gpus` are CUDA indices as this process sees them. The child sees those GPUs and no other."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_WITHHELD)}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    chosen = [visible.split(",")[index] if visible else str(index) for index in gpus]
    return environment | {"CUDA_VISIBLE_DEVICES": ",".join(chosen)}
