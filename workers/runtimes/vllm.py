"""Finds vLLM, and has it serve or load a release. Its pins are not ours, so it has its own environment."""

import json
import os
import re
import shutil
import subprocess
import tempfile
import time
import zipfile
from collections.abc import Sequence
from importlib.metadata import distributions
from pathlib import Path

import numpy as np

from cluster.documents import Value
from cluster.errors import InputError, QuantfleetError
from workers.runtimes import vllm_loader
from workers.runtimes.canaries import Answer, Canary
from workers.runtimes.runtime import Runtime, ask, child_environment, running
from workers.runtimes.server import Refused, Server, serving, timeout_seconds
from workers.runtimes.vllm_loader import SUITED_VERSION, Loaded

_ADVICE = "Set QUANTFLEET_VLLM to the Python of an environment that has vLLM. bin/setup-vllm builds one."
_LOADER_PACKAGE = "quantfleet_vllm_loader"
# These decide who can reach the server, or which weights it serves. A --config file could set any.
_RESERVED_FLAGS = ("--host", "--port", "--api-key", "--uds", "--config", "--model", "--grpc", "--headless")
_WEIGHTS_MEMORY = re.compile(r"Model loading took ([\d.]+) ?GiB")
_STAY_ON_THIS_MACHINE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "PYTHONNOUSERSITE": "1",
    "PYTHONUNBUFFERED": "1",
}
# By its command, because builds for other hardware go by other package names.
_PRINT_VERSION = """
from importlib.metadata import entry_points
for command in entry_points(group="console_scripts", name="vllm"):
    print("vllm", command.dist.version)
"""
_LIST_PLUGINS = """
from importlib.metadata import entry_points
everything = entry_points()
for group in everything.groups:
    if group.startswith("vllm."):
        print(*everything.select(group=group).names)
"""


def find_vllm() -> Runtime | None:
    setting = os.environ.get("QUANTFLEET_VLLM")
    if not setting or setting == "none":
        return None
    python = Path(setting).expanduser().absolute()  # Not resolved: a link is what makes it a venv's.
    found = re.search(r"^vllm (\S+)$", ask([python, "-I", "-c", _PRINT_VERSION], _ADVICE), re.MULTILINE)
    if not found:
        raise InputError(f"{python} has no vLLM installed. {_ADVICE}")
    return Runtime("vLLM", found[1], python)


def can_serve(runtime: Runtime) -> bool:
    """bin/setup-vllm marks its environments, which hold only what the loader needs."""
    return not (runtime.program.parent.parent / "vllm-installed-from").exists()


def prepare_environment(
    runtime: Runtime, packages: Path, plugins: Sequence[str], wheels: Sequence[Path], gpus: Sequence[int] = ()
) -> dict[str, str]:
    """Install `wheels` in the new folder `packages`, without their dependencies, and put it on the path."""
    packages.mkdir()
    for wheel in wheels:
        _unpack(wheel, packages)
    if plugins:
        _require(runtime, packages, plugins)
    environment = child_environment(gpus) | _STAY_ON_THIS_MACHINE
    # Compilers that vLLM calls, such as ninja, lie beside its Python.
    environment["PATH"] = os.pathsep.join([str(runtime.program.parent), os.environ.get("PATH", os.defpath)])
    environment["PYTHONPATH"] = str(packages)
    # With no names, those in the wheels: a release must not pass by a plugin that only this node has.
    environment["VLLM_PLUGINS"] = ",".join(plugins or _plugins_in(packages))
    return environment


def _unpack(wheel: Path, packages: Path) -> None:
    """Not by pip, which an environment made with uv does not have."""
    try:
        with zipfile.ZipFile(wheel) as archive:
            if not any(name.endswith(".dist-info/WHEEL") for name in archive.namelist()):
                raise zipfile.BadZipFile("it has no WHEEL file")
            archive.extractall(packages)
    except (OSError, zipfile.BadZipFile) as error:
        raise InputError(f"{Path(wheel).name} cannot be installed as a wheel: {error}.") from None
    for library in [*packages.glob("*.data/purelib"), *packages.glob("*.data/platlib")]:
        shutil.copytree(library, packages, dirs_exist_ok=True)


def _plugins_in(packages: Path) -> list[str]:
    points = (point for package in distributions(path=[str(packages)]) for point in package.entry_points)
    return sorted({point.name for point in points if point.group.startswith("vllm.")})


def _require(runtime: Runtime, packages: Path, plugins: Sequence[str]) -> None:
    """vLLM itself says nothing of a name that it cannot find."""
    known = {*_plugins_in(packages), *ask([runtime.program, "-I", "-c", _LIST_PLUGINS], _ADVICE).split()}
    if missing := [name for name in plugins if name not in known]:
        raise InputError(
            f"There is no vLLM plugin named {missing[0]!r}, among: {', '.join(sorted(known))}. "
            "Attach its wheel to the release, or correct the name."
        )


class Served(Value):
    answers: tuple[Answer, ...]  # One for each canary.
    start_seconds: float
    tokens_per_second: float | None  # One request at a time, prompts included. None with no output.
    weights_bytes: int | None  # None where the log does not say.


def check_flags(flags: Sequence[str]) -> None:
    for flag in flags:
        if re.match(r"--[\w-]+\s", flag):
            raise InputError(f"Give {flag.split()[0]} and its value as two items of serve_flags.")
        if re.search(r"(^|=)[/~]|^--hf[-_]t", flag):
            raise InputError(
                f"The vLLM flag {flag.partition('=')[0][:40]} would put a token or a local path in the "
                "release's card. Remove it."
            )
        # vLLM takes _ for -, any abbreviation that is unique, and a.b for a key inside a value.
        name = re.split("[=.]", flag)[0].replace("_", "-")
        if name.startswith("--") and any(reserved.startswith(name) for reserved in _RESERVED_FLAGS):
            raise InputError(
                f"The vLLM flag {name} is not allowed: the check sets the model, address and key. Remove it."
            )


def _default_flags(gpus: int) -> list[str]:
    """They leave the weights as much room as can be. The last of a repeated flag wins, so a recipe's does."""
    # A model's full context may not fit beside its weights.
    flags = ["--max-model-len", "auto", "--tensor-parallel-size", str(gpus or 1)]
    # Canaries go one at a time. vLLM plans for up to 1,024 at once, and refuses a model with recurrent
    # layers unless its cache has a block for each.
    flags += ["--max-num-seqs", "4"]
    # Not all of a GPU, since idle workers keep their CUDA contexts.
    return [*flags, "--gpu-memory-utilization", "0.9"] if gpus else flags


def serve(
    runtime: Runtime,
    folder: Path,
    canaries: Sequence[Canary],
    *,
    plugins: Sequence[str] = (),
    wheels: Sequence[Path] = (),
    flags: Sequence[str] = (),
    gpus: Sequence[int] = (),
) -> Served:
    check_flags(flags)
    vllm = [str(runtime.program), "-m", "vllm.entrypoints.cli.main"]
    command = [*vllm, "serve", str(Path(folder).absolute()), *_default_flags(len(gpus)), *flags]
    with tempfile.TemporaryDirectory(prefix="quantfleet-vllm-") as name:
        scratch = Path(name)
        environment = prepare_environment(runtime, scratch / "packages", plugins, wheels, gpus)
        with serving("vLLM", command, environment, "VLLM_API_KEY", scratch) as server:
            model = server.request("/v1/models")["data"][0]["id"]
            for canary in canaries[:1]:  # The first request pays for set-up, so it is not timed.
                _ask(server, model, canary.model_copy(update={"max_tokens": 2}))
            started = time.monotonic()
            answers = tuple(_ask(server, model, canary) for canary in canaries)
            seconds = time.monotonic() - started
            memory = _WEIGHTS_MEMORY.search(server.child.log())
    tokens = sum(answer.tokens for answer in answers)
    gibibytes = float(memory[1]) * (len(gpus) or 1) if memory else 0  # The log gives one GPU's share.
    return Served(
        answers=answers,
        start_seconds=server.start_seconds,
        tokens_per_second=tokens / seconds if tokens else None,
        weights_bytes=round(gibibytes * 2**30) or None,
    )


def _ask(server: Server, model: str, canary: Canary) -> Answer:
    try:
        reply = server.request("/v1/chat/completions", canary.request() | {"model": model})
    except Refused as error:
        return Answer(refusal=str(error))
    (choice,) = reply["choices"]
    return Answer(
        text=choice["message"]["content"] or "",
        stopped=choice["finish_reason"] == "stop",
        tokens=reply["usage"]["completion_tokens"],
    )


def check_loading(
    runtime: Runtime,
    folders: Sequence[Path],
    tokens: Sequence[int],
    *,
    plugins: Sequence[str] = (),
    wheels: Sequence[Path] = (),
) -> list[Loaded]:
    """The loader check: what vLLM makes of checkpoints where there is no GPU to serve them.

    One process takes all the folders, because importing vLLM takes longer than loading a small model.
    """
    if runtime.version.partition("+")[0] != SUITED_VERSION:
        reason = f"The loader check is written for vLLM {SUITED_VERSION}, not {runtime.version}."
        return [Loaded(unsupported=reason, no_logits_because=reason) for _ in folders]
    if not folders:
        return []
    with tempfile.TemporaryDirectory(prefix="quantfleet-vllm-") as name:
        scratch = Path(name)
        environment = prepare_environment(runtime, scratch / "packages", plugins, wheels) | {
            "VLLM_TARGET_DEVICE": "cpu",
            "TORCHDYNAMO_DISABLE": "1",
            "VLLM_CACHE_ROOT": str(scratch / "cache"),
        }
        shutil.copytree(Path(vllm_loader.__file__).parent, scratch / "packages" / _LOADER_PACKAGE)
        paths = [str(Path(folder).absolute()) for folder in folders]
        request = {"folders": paths, "tokens": [int(token) for token in tokens]}
        (scratch / "request.json").write_text(json.dumps(request))
        with running([runtime.program, "-m", _LOADER_PACKAGE, scratch], environment, scratch) as child:
            try:
                failure = child.ending() if child.process.wait(timeout_seconds() * len(folders)) else None
            except subprocess.TimeoutExpired:
                failure = "ran out of time (QUANTFLEET_RUNTIME_TIMEOUT can allow it more)"
        if failure and not (scratch / "started").exists():
            raise QuantfleetError(f"The loader check {failure} at its start:\n{child.log_tail()}\n{_ADVICE}")
        if failure:  # Most likely for want of memory, which says nothing of the checkpoint.
            folder = folders[min(len(list(scratch.glob("[0-9]*.json"))), len(folders) - 1)]
            raise QuantfleetError(f"The loader check {failure} while loading {folder}:\n{child.log_tail()}")
        return [_read_loaded(scratch / str(number)) for number in range(len(folders))]


def _read_loaded(stem: Path) -> Loaded:
    found = Loaded(**json.loads(stem.with_suffix(".json").read_text()))
    if stem.with_suffix(".npy").exists():
        found.logits, found.unrounded_logits = np.load(stem.with_suffix(".npy"))
    elif found.no_logits_because is None:
        found.no_logits_because = found.unsupported or "It did not load soundly."
    return found
