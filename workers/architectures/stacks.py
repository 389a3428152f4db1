"""Experts that a file stacks in one tensor, as the separate runs of bytes that they are."""

import re
from collections.abc import Iterable, Mapping

from workers.architectures.experts import MAX_EXPERTS
from workers.architectures.specs import unstacked_name
from workers.tensors import TensorEntry


def _cut(entry: TensorEntry, names: list[str]) -> list[TensorEntry]:
    size, shape = entry.size // len(names), (entry.shape[0] * entry.shape[1] // len(names), entry.shape[2])
    return [
        TensorEntry(name=name, type=entry.type, shape=shape, offset=entry.offset + index * size, size=size)
        for index, name in enumerate(names)
    ]


def _is_stack(entry: TensorEntry) -> bool:
    return len(entry.shape) == 3 and entry.shape[0] <= MAX_EXPERTS and entry.size > 0


def unstack_gguf(entries: Iterable[TensorEntry]) -> list[TensorEntry]:
    return [
        part
        for entry in entries
        for part in (
            _cut(entry, [unstacked_name(entry.name, expert) for expert in range(entry.shape[0])])
            if _is_stack(entry)
            else [entry]
        )
    ]


def _expert_names(entry: TensorEntry, everything: Mapping[str, TensorEntry]) -> list[str]:
    found = re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", entry.name)
    if not found or not _is_stack(entry):
        return []
    gate_up, down = (everything.get(f"{found[1]}.{kind}_proj") for kind in ("gate_up", "down"))
    # Some architectures transpose these, which the pair's shapes show.
    if not (gate_up and down and _is_stack(down)) or gate_up.shape[1:] != (2 * down.shape[2], down.shape[1]):
        return []
    experts, kinds = range(entry.shape[0]), found[2].split("_")
    return [f"{found[1]}.{expert}.{kind}_proj.weight" for expert in experts for kind in kinds]


def unstack_safetensors(
    entries: Iterable[TensorEntry], everything: Mapping[str, TensorEntry]
) -> list[TensorEntry]:
    """`everything` has the tensors of the checkpoint's other files too."""
    named = ((entry, _expert_names(entry, everything)) for entry in entries)
    return [part for entry, names in named for part in (_cut(entry, names) if names else [entry])]
