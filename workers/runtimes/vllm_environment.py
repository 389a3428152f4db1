"""The variables and plugins that a process in vLLM's environment starts with."""

import os
import shutil
import zipfile
from collections.abc import Sequence
from importlib.metadata import distributions
from pathlib import Path

from cluster.errors import InputError
from workers.runtimes.runtime import Runtime, ask, child_environment

WAY_OUT = "Set QUANTFLEET_VLLM to the Python of an environment that has vLLM. bin/setup-vllm builds one."

_PRIVATE = {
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
_LIST_PLUGINS = """
from importlib.metadata import entry_points
everything = entry_points()
for group in everything.groups:
    if group.startswith("vllm."):
        print(*everything.select(group=group).names)
"""


def prepare_environment(
    runtime: Runtime, packages: Path, plugins: Sequence[str], wheels: Sequence[Path], gpus: Sequence[int] = ()
) -> dict[str, str]:
    """Install `wheels` in the new folder `packages`, without their dependencies, and put it on the path."""
    packages.mkdir()
    for wheel in wheels:
        _unpack(wheel, packages)
    if plugins:
        _require(runtime, packages, plugins)
    environment = child_environment(gpus) | _PRIVATE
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
    known = {*_plugins_in(packages), *ask([runtime.program, "-I", "-c", _LIST_PLUGINS], WAY_OUT).split()}
    if missing := [name for name in plugins if name not in known]:
        raise InputError(
            f"There is no vLLM plugin named {missing[0]!r}, among: {', '.join(sorted(known))}. "
            "Attach its wheel to the release, or correct the name."
        )
