"""Settings that belong to a machine rather than to a recipe. They come from the environment."""

import os
from pathlib import Path

from cluster.errors import InputError
from cluster.sizes import parse_size


def flag(name: str) -> bool:
    return os.environ.get(name, "").strip().lower() in ("1", "true", "yes")


def seconds(name: str, default: float) -> float:
    text = os.environ.get(name) or str(default)
    if not text.replace(".", "", 1).isdecimal() or float(text) == 0:
        raise InputError(f"{name} is {text!r}. Set it to a number of seconds above zero.")
    return float(text)


def cache_folder() -> Path:
    if folder := os.environ.get("QUANTFLEET_CACHE"):
        return Path(os.path.expanduser(folder)) / "blobs"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "quantfleet/blobs"


def size(name: str, default: str) -> int:
    try:
        return parse_size(os.environ.get(name) or default)
    except ValueError as error:
        raise InputError(f"{name}: {error}.") from None
