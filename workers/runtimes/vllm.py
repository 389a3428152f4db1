"""vLLM lives in an environment of its own, since its pins are not ours. This finds it and uses it."""

import os
import re
from pathlib import Path

from cluster.errors import InputError
from workers.runtimes.runtime import Runtime, ask
from workers.runtimes.vllm_environment import WAY_OUT
from workers.runtimes.vllm_loading import Loaded, check_loading
from workers.runtimes.vllm_serving import Served, check_flags, serve

__all__ = ["Loaded", "Served", "can_serve", "check_flags", "check_loading", "find_vllm", "serve"]

# By its command, because builds for other hardware go by other package names.
_PRINT_VERSION = """
from importlib.metadata import entry_points
for command in entry_points(group="console_scripts", name="vllm"):
    print("vllm", command.dist.version)
"""


def find_vllm() -> Runtime | None:
    setting = os.environ.get("QUANTFLEET_VLLM")
    if not setting or setting == "none":
        return None
    python = Path(setting).expanduser().absolute()  # Not resolved: a link is what makes it a venv's.
    found = re.search(r"^vllm (\S+)$", ask([python, "-I", "-c", _PRINT_VERSION], WAY_OUT), re.MULTILINE)
    if not found:
        raise InputError(f"{python} has no vLLM installed. {WAY_OUT}")
    return Runtime("vLLM", found[1], python)


def can_serve(runtime: Runtime) -> bool:
    """bin/setup-vllm marks its environments, which hold only what the loader needs."""
    return not (runtime.program.parent.parent / "vllm-installed-from").exists()
