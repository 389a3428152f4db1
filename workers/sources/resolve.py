"""Turns what the user typed for a model into a pinned Source."""

import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Literal

from cluster.blobs import Blob
from cluster.errors import InputError, StoreError, Unavailable
from cluster.sizes import format_size
from cluster.store import is_s3, open_store
from cluster.store.base import check_key
from workers.containers.safetensors.header import INDEX, read_safetensors_header
from workers.data.text import parse_json_object
from workers.sources.files import describe_file, range_reader, read_whole
from workers.sources.gguf_source import resolve_gguf_source
from workers.sources.source import RemoteFile, Source, WeightFile
from workers.tokenizer.loading import TOKENIZER_FILE

MAX_SIDE_FILE_BYTES = 128 * 2**20
LICENCE = re.compile(r"(licen[cs]e|notice|copying)([-_.]\w+)?", re.IGNORECASE)
_OWN_CODE = re.compile(r"\w[\w.-]*\.(py|model|tiktoken)")
_SIDE_FILES = {
    INDEX,
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
}


def is_side_file(name: str) -> bool:
    return bool(name in _SIDE_FILES or LICENCE.fullmatch(name) or TOKENIZER_FILE.fullmatch(name))


class _Folder:
    """A local folder or an S3 prefix, with the methods of a HubRepository."""

    def __init__(self, uri: str) -> None:
        store = open_store(uri)
        self.describe = partial(describe_file, store)
        self.names = [entry.key for entry in store.entries(recursive=False)]
        for folder in store.folders(""):
            is_read = folder == "additional_chat_templates"
            self.names += [entry.key for entry in store.entries(folder)] if is_read else [f"{folder}/"]


def _weight_names(names: list[str], index: bytes | None, model: str) -> list[str]:
    if "model.safetensors" in names:  # As in transformers, it outranks an index left from an earlier save.
        return ["model.safetensors"]
    if index is not None:
        weight_map = parse_json_object(index, INDEX).get("weight_map")
        if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
            raise InputError(f"{INDEX} of {model} has no valid weight_map. Restore it from the original.")
        listed = sorted({check_key(name) for name in weight_map.values()})
        if absent := [name for name in listed if "/" not in name and name not in names]:
            raise InputError(
                f"{model} is incomplete: {INDEX} lists {absent[0]}, which is missing. Copy it again."
            )
        return listed
    if found := [name for name in names if name.endswith(".safetensors")]:
        return found
    pickled = any(name.endswith((".bin", ".pt", ".pth")) for name in names)
    advice = "Pickled weights are never loaded: save them as safetensors." if pickled else "Copy it again."
    raise InputError(f"{model} has no .safetensors weights. {advice}")


def _with_header(file: RemoteFile, model: str) -> WeightFile:
    tensors = read_safetensors_header(range_reader(file.location), file.size, f"{file.name} of {model}")
    return WeightFile(**file.model_dump(), tensors=tuple(tensors))


def _declared_license(card: bytes) -> str | None:
    front_matter = re.match(rb"(?:\xef\xbb\xbf)?\s*---(.*?)\n---", card, re.DOTALL)
    found = front_matter and re.search(rb"^license:[\s'\"\[-]*([\w.+-]{1,64})", front_matter[1], re.MULTILINE)
    return found[1].decode() if found else None


def _resolve(model: str, keep: Callable[[bytes], Blob]) -> Source:
    from workers.sources.hub import HubRepository

    kind: Literal["hub", "folder", "s3"]
    place: _Folder | HubRepository
    path, revision = Path(os.path.expanduser(model)), None
    if is_s3(model):
        kind, place, identifier = "s3", _Folder(model), model.rstrip("/").rpartition("/")[2]
    elif path.is_dir():
        kind, place, identifier = "folder", _Folder(str(path.resolve())), path.resolve().name
    elif path.is_file():
        raise InputError(f"{model} is a file. Give a .gguf, or the folder that holds config.json.")
    elif model.startswith(("/", ".", "~")):
        raise InputError(f"The model folder {model} does not exist. Check the path.")
    else:
        place = HubRepository(model)
        kind, identifier, revision = "hub", place.repo, place.commit
    if "config.json" not in place.names:
        gguf = next((name for name in place.names if name.endswith(".gguf") and "mmproj" not in name), None)
        if gguf:
            raise InputError(f"{model} has no config.json. Name a file in it, as in {model}/{gguf}.")
        raise InputError(f"{model} has no config.json. Give a model as transformers saves it.")

    def read_side_file(name: str) -> bytes:
        file = place.describe(name)
        if file.size > MAX_SIDE_FILE_BYTES:
            raise InputError(f"{name} of {model} is over the limit of {format_size(MAX_SIDE_FILE_BYTES)}.")
        return read_whole(file)

    wanted = list(filter(is_side_file, place.names))
    with ThreadPoolExecutor(8) as pool:
        card = pool.submit(lambda: read_side_file("README.md") if "README.md" in place.names else b"")
        side_files = dict(zip(wanted, pool.map(read_side_file, wanted), strict=True))
        configs = (side_files.get(name, b"") for name in ("config.json", "tokenizer_config.json"))
        if any(b'"auto_map"' in config for config in configs):
            # The model's own code, which runtimes need. Here it is only copied.
            own = [name for name in place.names if name not in wanted and _OWN_CODE.fullmatch(name)]
            side_files |= zip(own, pool.map(read_side_file, own), strict=True)
        names = _weight_names(place.names, side_files.get(INDEX), model)
        weights = tuple(pool.map(lambda name: _with_header(place.describe(name), model), names))
    unused = [name for name in place.names if name not in (*side_files, *names) and not name.startswith(".")]
    return Source(
        kind=kind,
        id=identifier,
        revision=revision,
        weights=weights,
        side_files={name: keep(data) for name, data in side_files.items()},
        unused_files=tuple(sorted({re.sub("/.*", "/", name) for name in unused})),
        license=_declared_license(card.result()),
    )


def resolve_source(model: str, keep: Callable[[bytes], Blob]) -> Source:
    """Read headers and small files only. `keep` is given the bytes of each small file."""
    try:
        is_gguf = model.lower().endswith(".gguf") and not os.path.isdir(model)
        return resolve_gguf_source(model, keep) if is_gguf else _resolve(model, keep)
    except (StoreError, Unavailable) as error:
        raise InputError(f"Cannot read the model. {error}") from None
