"""Finds the judges and peers (llama.cpp, SeaweedFS) that tests and benchmarks run."""

import os
import shutil
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent


def find_tool(name: str) -> Path | None:
    """Look in $QUANTFLEET_TOOLS/bin, then where bin/test installs, then on PATH."""
    prefixes = [os.environ.get("QUANTFLEET_TOOLS"), CHECKOUT / ".tools"]
    folders = [str(Path(prefix) / "bin") for prefix in prefixes if prefix]
    found = shutil.which(name, path=os.pathsep.join([*folders, os.environ.get("PATH", "")]))
    return Path(found) if found else None
