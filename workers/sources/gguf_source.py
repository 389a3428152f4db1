"""Finds a GGUF file and its sibling parts, and reads their headers."""

import posixpath
import re
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from gguf import GGUFValueType

from cluster.blobs import Blob
from cluster.documents import fingerprint
from cluster.errors import InputError, StoreError, Unavailable
from cluster.store import is_s3
from workers.containers.gguf.header import GgufHeader, Typed, pack_header, read_gguf_header
from workers.containers.gguf.rope import ROPE_DIVISORS
from workers.sources.files import is_on_hub, locate, range_reader
from workers.sources.source import Source, WeightFile
from workers.tensors import decode

MAX_PARTS = 4096
_PART = r"-\d{5}-of-(\d{5})\.gguf$"


def _full_uri(uri: str) -> str:
    """OWNER/REPO/FILE is on the Hub, unless there is a folder called OWNER."""
    is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+(@[^/]+)?/.+", uri)
    return f"hf://{uri}" if is_hub_id and not Path(uri.partition("/")[0]).exists() else uri


def _part_names(name: str) -> list[str]:
    split = re.search(_PART, name)
    if not split or not 0 < int(split[1]) <= MAX_PARTS:
        return [name]
    numbers = range(1, int(split[1]) + 1)
    return [f"{name[: split.start()]}-{number:05}-of-{split[1]}.gguf" for number in numbers]


def read_parts(uri: str) -> tuple[tuple[WeightFile, ...], GgufHeader]:
    """Return the parts, and the first one's header. `uri` is a path, an S3 URI or OWNER/REPO/FILE."""
    parts, first = [], None
    try:
        describe, name = locate(_full_uri(uri))
        for file in map(describe, _part_names(name)):
            header = read_gguf_header(range_reader(file.location), file.size, file.name)
            first = first or header
            parts.append(WeightFile(**file.model_dump(), tensors=tuple(header.tensors)))
    except (StoreError, Unavailable) as error:
        raise InputError(f"Cannot read the GGUF file. {error}") from None
    assert first is not None
    count = first.metadata.get("split.count")
    if count and count != len(parts):
        raise InputError(f"{name} is one of {count} parts. Give them their NAME-00001-of-0000N.gguf names.")
    return tuple(parts), first


def resolve_gguf(uri: str) -> tuple[tuple[WeightFile, ...], str | None]:
    """Return the parts, and a hash of the vocabulary."""
    parts, header = read_parts(uri)
    tokens = header.metadata.get("tokenizer.ggml.tokens")
    return parts, vocabulary_hash(tokens) if isinstance(tokens, list) else None


def resolve_gguf_source(uri: str, keep: Callable[[bytes], Blob]) -> Source:
    parts, header = read_parts(uri)
    first, fields = parts[0], header.fields
    if not isinstance(header.metadata.get("general.architecture"), str):
        raise InputError(f"{first.name} names no architecture, so it is not a model.")
    # Planning needs this one small tensor, so it travels with the metadata.
    for part, entry in ((file, tensor) for file in parts for tensor in file.tensors):
        if entry.name == ROPE_DIVISORS and entry.type == "F32" and entry.size <= 2**16:
            divisors = decode(range_reader(part.location)(entry.offset, entry.size), "F32", entry.size // 4)
            fields[ROPE_DIVISORS] = Typed(GGUFValueType.FLOAT32, divisors[0].tolist())
    kind: Literal["hub", "folder", "s3"] = "s3" if is_s3(uri) else "folder"
    identifier, revision = posixpath.basename(first.name), None
    if is_on_hub(first.location):
        repo = first.location.removeprefix("hf://").partition("@")[0]
        kind, identifier, revision = "hub", repo, first.stamp
    license_name = header.metadata.get("general.license")
    return Source(
        kind=kind,
        id=identifier,
        revision=revision,
        weights=parts,
        side_files={},
        unused_files=(),
        gguf_metadata=keep(pack_header(dict(fields), [])),
        license=license_name if isinstance(license_name, str) and license_name.isprintable() else None,
    )


def gguf_stem(name: str) -> str:
    """`model` for `model-BF16-00001-of-00002.gguf`."""
    return re.sub(rf"([-._](b?f16|f32))?({_PART}|\.gguf$)", "", name, flags=re.IGNORECASE)


def vocabulary_hash(tokens: list[str]) -> str:
    """Converters name padding tokens in different ways, and spell added tokens' spaces in two."""
    real = (str(token).replace("▁", " ") for token in tokens)
    return fingerprint([token for token in real if not re.fullmatch(r"\[PAD\d+\]|<dummy\d+>", token)])
