"""Accounts for every tensor of a checkpoint against its architecture."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from cluster.errors import InputError
from workers.architectures import Unsupported
from workers.architectures.base import Architecture
from workers.architectures.by_name import spec_from_name
from workers.architectures.specs import Part, TensorSpec
from workers.tensors import TensorEntry


@dataclass(frozen=True)
class Checkpoint:
    tensors: list[TensorSpec]  # The language model's.
    entries: dict[str, TensorEntry]  # By TensorSpec.name, for `others` too.
    others: list[TensorSpec] = field(default_factory=list)  # Towers and the like, under their whole names.
    dropped: dict[str, str] = field(default_factory=dict)  # The checkpoint's name, and why.
    tied_copy: TensorEntry | None = None  # A saved head that the config says equals the embeddings.


def some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def no_place_for(names: list[str], model: str, model_type: str) -> InputError:
    return InputError(
        f"{model} has tensors that its architecture ({model_type}) has no place for: {some(names)}. "
        "Correct config.json, or name them in --drop-tensors."
    )


def _check_complete(
    shapes: Mapping[str, tuple[int, ...]], entries: Mapping[str, TensorEntry], model: str
) -> None:
    if missing := [name for name in shapes if name not in entries]:
        raise InputError(
            f"The weights of {model} are incomplete: its config calls for {some(missing)}. "
            "Copy the model again, or correct the config."
        )
    for name, shape in shapes.items():
        if entries[name].shape != shape:
            raise InputError(
                f"{entries[name].name} of {model} has shape {list(entries[name].shape)}, but its config "
                f"calls for {list(shape)}. The config and the weights must come from the same model."
            )


def match_safetensors(found: Mapping[str, TensorEntry], architecture: Architecture, model: str) -> Checkpoint:
    entries: dict[str, TensorEntry] = {}
    dropped = {}
    for entry in found.values():
        prefix = next((prefix for prefix in architecture.prefixes if entry.name.startswith(prefix)), "")
        name = entry.name.removeprefix(prefix)
        if name in entries:
            raise InputError(f"{model} holds {entry.name} under two prefixes. Remove the stale weights file.")
        if re.search(architecture.buffers, name):
            dropped[entry.name] = "a buffer that runtimes compute"
        else:
            entries[name] = entry
    tied_copy = None
    if architecture.tie_word_embeddings and "lm_head.weight" in entries:
        head = entries.pop("lm_head.weight")
        if entries.setdefault(architecture.head.name, head) is not head:
            tied_copy, dropped[head.name] = head, "a copy of the tied embeddings"

    specs = [*architecture.tensors(), *architecture.prediction_tensors()]
    _check_complete({spec.name: spec.source_shape for spec in specs}, entries, model)
    own = {spec.name: entries.pop(spec.name) for spec in specs}
    if inside := [e.name for name, e in entries.items() if name.startswith(f"{architecture.blocks_module}.")]:
        raise no_place_for(inside, model, architecture.model_type)
    others = [
        replace(
            spec, block=None, part=spec.part if spec.part in (Part.TOWER, Part.PREDICTION) else Part.UNKNOWN
        )
        for spec in map(spec_from_name, entries.values())
    ]
    return Checkpoint(
        specs, own | {entry.name: entry for entry in entries.values()}, others, dropped, tied_copy
    )


def match_gguf(found: Mapping[str, TensorEntry], architecture: Architecture, model: str) -> Checkpoint:
    specs = [*architecture.tensors(), *architecture.prediction_tensors()]
    shapes = {spec.in_gguf: spec.shape for spec in specs}
    if extra := sorted(found.keys() - shapes.keys() - architecture.computed_tensors().keys()):
        raise Unsupported(
            f"{model} has tensors that {architecture.gguf_name} does not have here: {some(extra)}."
        )
    _check_complete(shapes, found, model)
    return Checkpoint(specs, {spec.name: found[spec.in_gguf] for spec in specs})
