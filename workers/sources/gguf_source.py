"""Finds a GGUF file and its sibling parts, and reads their headers."""

import re
from collections.abc import Callable
from pathlib import Path

from cluster.documents import fingerprint
from cluster.errors import InputError, StoreError, Unavailable
from cluster.store import is_s3, open_file
from workers.containers.gguf_header import read_gguf_header
from workers.sources.files import describe_file, range_reader
from workers.sources.source import RemoteFile, WeightFile

MAX_PARTS = 4096


def _locate(uri: str) -> tuple[Callable[[str], RemoteFile], str]:
    on_hub = re.fullmatch(r"(\w[\w.-]*/[\w.-]+(?:@[^/]+)?)/(.+)", uri)
    if on_hub and not is_s3(uri) and not Path(uri.partition("/")[0]).exists():
        from workers.sources.hub import HubRepository

        return HubRepository(on_hub[1]).describe, on_hub[2]
    store, name = open_file(uri)
    return lambda sibling: describe_file(store, sibling), name


def _part_names(name: str) -> list[str]:
    split = re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", name)
    if not split or not 0 < int(split[2]) <= MAX_PARTS:
        return [name]
    return [f"{split[1]}-{number:05}-of-{split[2]}.gguf" for number in range(1, int(split[2]) + 1)]


def resolve_gguf(uri: str) -> tuple[tuple[WeightFile, ...], str | None]:
    """Return the parts, and a hash of the vocabulary. `uri` is a path, an S3 URI or OWNER/REPO/FILE."""
    parts, tokens = [], None
    try:
        describe, name = _locate(uri)
        for file in map(describe, _part_names(name)):
            header = read_gguf_header(range_reader(file.location), file.size, file.name)
            tokens = tokens or header.metadata.get("tokenizer.ggml.tokens")
            parts.append(WeightFile(**file.model_dump(), tensors=tuple(header.tensors)))
    except (StoreError, Unavailable) as error:
        raise InputError(f"Cannot read the GGUF file. {error}") from None
    return tuple(parts), vocabulary_hash(tokens) if isinstance(tokens, list) else None


def vocabulary_hash(tokens: list[str]) -> str:
    """Converters name padding tokens in different ways, and spell added tokens' spaces in two."""
    real = (str(token).replace("▁", " ") for token in tokens)
    return fingerprint([token for token in real if not re.fullmatch(r"\[PAD\d+\]|<dummy\d+>", token)])
