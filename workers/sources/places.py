"""A folder, an S3 prefix or a Hub repository, as a list of files that can be described and read."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from cluster.errors import InputError
from cluster.sizes import format_size
from cluster.store import is_s3, open_store
from workers.sources.files import describe_file, read_whole
from workers.sources.source import RemoteFile

MAX_SIDE_FILE_BYTES = 128 * 2**20


@dataclass(frozen=True)
class Place:
    uri: str  # As it was typed.
    kind: Literal["hub", "folder", "s3"]
    id: str
    revision: str | None
    names: list[str]
    describe: Callable[[str], RemoteFile]

    def read(self, name: str) -> bytes:
        if (file := self.describe(name)).size > MAX_SIDE_FILE_BYTES:
            raise InputError(f"{name} of {self.uri} is over the limit of {format_size(MAX_SIDE_FILE_BYTES)}.")
        return read_whole(file)


def last_part(path: str) -> str:
    """A folder's name. A snapshot in the Hub's cache goes by its repository, not by its commit."""
    snapshot = re.search(r"(?:^|/)models--(?:[^/]+?--)?([^/]+)/snapshots/[^/]+/*$", path)
    return snapshot[1] if snapshot else path.rstrip("/").rpartition("/")[2]


def _folder(typed: str, kind: Literal["folder", "s3"], uri: str) -> Place:
    store = open_store(uri)
    names = [entry.key for entry in store.entries(recursive=False)]
    for folder in store.folders(""):
        is_read = folder == "additional_chat_templates"
        names += [entry.key for entry in store.entries(folder)] if is_read else [f"{folder}/"]
    return Place(typed, kind, last_part(uri), None, names, partial(describe_file, store))


def hub_place(model: str) -> Place:
    from workers.sources.hub import HubRepository

    found = HubRepository(model)
    return Place(model, "hub", found.repo, found.commit, found.names, found.describe)


def open_place(model: str) -> Place:
    path = Path(os.path.expanduser(model))
    if is_s3(model):
        return _folder(model, "s3", model)
    if path.is_dir():
        return _folder(model, "folder", str(path.resolve()))
    if path.is_file():
        raise InputError(f"{model} is a file. Give a .gguf, or the folder that holds config.json.")
    if model.startswith(("/", ".", "~")):
        raise InputError(f"The model folder {model} does not exist. Check the path.")
    return hub_place(model)
