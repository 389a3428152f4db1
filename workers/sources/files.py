"""Reads byte ranges of a user's file, wherever it is."""

from collections.abc import Callable
from functools import partial

from cluster.errors import InputError
from cluster.store import Store, open_file
from workers.sources.source import RemoteFile


def is_on_hub(location: str) -> bool:
    return location.startswith("hf://")


def is_local(location: str) -> bool:
    return "://" not in location


def range_reader(location: str) -> Callable[[int, int], bytes]:
    """A function from a start and a length to bytes."""
    if is_on_hub(location):
        from workers.sources.hub import read_hub_range

        return partial(read_hub_range, location)
    store, key = open_file(location)
    return partial(store.read, key)


def describe_file(store: Store, name: str) -> RemoteFile:
    entry = store.stat(name)
    if entry is None:
        raise InputError(f"{store.locate(name)} does not exist. Check the path, or copy the file again.")
    return RemoteFile(name=name, location=store.locate(name), size=entry.size, stamp=entry.stamp)


def check_unchanged(file: RemoteFile) -> None:
    if is_on_hub(file.location):
        return
    store, key = open_file(file.location)
    entry = store.stat(key)
    if entry is None or entry.stamp != file.stamp:
        raise InputError(
            f"{file.name} has changed since the job was planned, or this node cannot see it. "
            "Submit the job again from the machine that has it."
        )
