"""Reads byte ranges of a user's file, wherever it is."""

import re
from collections.abc import Callable, Iterator
from functools import partial

from cluster.errors import InputError
from cluster.store import Store, open_file
from cluster.store.base import REMOTE_STREAMS, stream_ranges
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


def stream_file(file: RemoteFile) -> Iterator[bytes]:
    streams = 1 if is_local(file.location) else REMOTE_STREAMS
    return stream_ranges(range_reader(file.location), file.size, streams)


def describe_file(store: Store, name: str) -> RemoteFile:
    entry = store.stat(name)
    if entry is None:
        raise InputError(f"{store.locate(name)} does not exist, or is not a file. Check the path.")
    return RemoteFile(name=name, location=store.locate(name), size=entry.size, stamp=entry.stamp)


def locate(uri: str) -> tuple[Callable[[str], RemoteFile], str]:
    """A file's name, and what describes it and its siblings.

    `uri` is a path, an S3 URI, or hf://[datasets/]OWNER/REPO[@REVISION]/FILE.
    """
    if is_on_hub(uri):
        from workers.sources.hub import HubRepository

        found = re.fullmatch(r"hf://((?:datasets/)?[^/]+/[^/]+)/(.+)", uri)
        if not found:
            raise InputError(
                f"{uri} names no file. Write hf://datasets/OWNER/NAME/FILE, or hf://OWNER/NAME/FILE."
            )
        return HubRepository(found[1]).describe, found[2]
    store, name = open_file(uri)
    return partial(describe_file, store), name


def find_file(uri: str) -> RemoteFile:
    describe, name = locate(uri)
    return describe(name)


def read_whole(file: RemoteFile) -> bytes:
    if is_on_hub(file.location):
        from workers.sources.hub import download

        return download(file.location)
    return range_reader(file.location)(0, file.size) if file.size else b""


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
