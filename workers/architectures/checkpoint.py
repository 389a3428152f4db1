"""Accounts for every tensor of a checkpoint against its architecture."""

import re
from dataclasses import dataclass

from cluster.errors import InputError
from workers.architectures.base import Architecture
from workers.sources.source import Source
from workers.tensors import FLOAT_TYPES, TensorEntry


@dataclass(frozen=True)
class Checkpoint:
    entries: dict[str, TensorEntry]  # By TensorSpec.name.
    dropped: dict[str, str]  # The checkpoint's name, and why.
    tied_copy: TensorEntry | None  # A saved head that the config says equals the embeddings.


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def match_checkpoint(source: Source, architecture: Architecture) -> Checkpoint:
    entries: dict[str, TensorEntry] = {}
    dropped = {}
    for entry in (entry for file in source.weights for entry in file.tensors):
        name = entry.name.removeprefix(architecture.prefix)
        if name in entries:
            raise InputError(f"{source.id} holds {entry.name} twice. Remove the stale weights file.")
        if re.search(architecture.buffers, name):
            dropped[entry.name] = "a buffer that runtimes compute"
        else:
            entries[name] = entry
    tied_copy = None
    if architecture.tie_word_embeddings and "lm_head.weight" in entries:
        head = entries.pop("lm_head.weight")
        if entries.setdefault(architecture.head.name, head) is not head:
            tied_copy, dropped[head.name] = head, "a copy of the tied embeddings"

    specs = architecture.tensors()
    if missing := [spec.name for spec in specs if spec.name not in entries]:
        raise InputError(
            f"The weights of {source.id} are incomplete: config.json calls for {_some(missing)}. "
            "Copy the model again, or correct config.json."
        )
    if unknown := sorted(entries.keys() - {spec.name for spec in specs}):
        raise InputError(
            f"{source.id} has tensors that its config.json ({architecture.model_type}) has no place for: "
            f"{_some([entries[name].name for name in unknown])}. Correct config.json, or remove them."
        )
    for spec in specs:
        entry = entries[spec.name]
        if entry.shape != spec.source_shape:
            raise InputError(
                f"{entry.name} of {source.id} has shape {list(entry.shape)}, but config.json calls for "
                f"{list(spec.source_shape)}. The config and the weights must come from the same model."
            )
        if entry.type not in FLOAT_TYPES:
            raise InputError(
                f"{entry.name} of {source.id} is {entry.type}. Give weights in {', '.join(FLOAT_TYPES)}."
            )
    return Checkpoint(entries, dropped, tied_copy)
