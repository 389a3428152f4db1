"""Looks at whether a saved head is a copy of the embeddings. transformers ties the two only if it is."""

import re
from collections.abc import Sequence
from itertools import product

from workers.model.by_name import role_from_name
from workers.model.specs import Role
from workers.sources.adapter import ADAPTER_WEIGHTS
from workers.sources.files import range_reader
from workers.sources.source import WeightFile
from workers.tensors import TensorEntry

_SAMPLE_BYTES = 2**16


class HeadDiffers(Exception):
    """The plan took the head for a copy, and all its bytes have now shown otherwise."""


def _ends(file: WeightFile, entry: TensorEntry) -> list[bytes]:
    """Tokens that a fine-tune adds are in the last rows."""
    read, count = range_reader(file.location), min(entry.size, _SAMPLE_BYTES)
    return [read(start, count) for start in (entry.offset, entry.offset + entry.size - count)]


def head_differs(weights: Sequence[WeightFile], config: bytes) -> bool:
    """By samples, so that planning is quick. Ingest compares the rest."""
    if set(re.findall(rb'"tie_word_embeddings":\s*(\w+)', config)) == {b"false"}:
        return False
    found: dict[Role, list[tuple[WeightFile, TensorEntry]]] = {Role.HEAD: [], Role.EMBEDDING: []}
    for file, entry in ((each, entry) for each in weights for entry in each.tensors):
        if "embed" in entry.name or "head" in entry.name or "wte" in entry.name:
            found.get(role_from_name(entry.name.replace(".base_layer", ""), entry.shape), []).append(
                (file, entry)
            )
    pairs = (
        (head, table)
        for head, table in product(found[Role.HEAD][:4], found[Role.EMBEDDING][:16])
        if head[1].shape == table[1].shape
        and (head[0].name == ADAPTER_WEIGHTS) == (table[0].name == ADAPTER_WEIGHTS)
    )
    differing = [_ends(*head) != _ends(*table) for head, table in pairs]
    return bool(differing) and all(differing)
