"""Finds where AWQ's scales can be folded: it guesses from a rehearsal, and keeps what changes no logit."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from workers.model.rehearsal import Rehearsal, agree
from workers.model.specs import Fold, module_of
from workers.model.stand_ins import checksum


def _head_sizes(rehearsal: Rehearsal, module: str) -> set[int]:
    """Attention modules say how wide their heads are."""
    owner = rehearsal.skeleton.module(module_of(module))
    return {
        size
        for name in ("v_head_dim", "head_dim", "head_size")
        if type(size := getattr(owner, name, 0)) is int and size
    }


def _guesses(rehearsal: Rehearsal) -> Iterator[Fold]:
    """For each input in a block, what may have made it: a norm, or else a matrix beside its readers."""
    weights, readers = rehearsal.stand_ins.weights, defaultdict(list)
    matrices = [name for name in rehearsal.inputs if rehearsal.network.block_of(name) is not None]
    matrices = [name for name in matrices if name.endswith(".weight")]
    for name in matrices:
        readers[rehearsal.network.block_of(name), rehearsal.inputs[name]].append(module_of(name))
    norms = {
        (rehearsal.network.block_of(name), checksum(result)): name
        for name, _, result in rehearsal.calls
        if isinstance(result, Tensor) and f"{name}.weight" in weights and weights[f"{name}.weight"].ndim == 1
    }
    for key, modules in readers.items():
        consumers, first = tuple(modules), f"{modules[0]}.weight"
        if key in norms and len(weights[f"{norms[key]}.weight"]) == weights[first].shape[1]:
            yield from (Fold(norms[key], consumers, offset=offset) for offset in (0, 1))
            continue
        siblings = [
            n for n in matrices[: matrices.index(first)] if module_of(module_of(n)) == module_of(modules[0])
        ]
        for name in reversed(siblings):
            repeats, rest = divmod(weights[first].shape[1], len(weights[name]))
            sizes = set() if rest else {1} if repeats == 1 else _head_sizes(rehearsal, modules[0])
            yield from (
                Fold(module_of(name), consumers, size, repeats)
                for size in sizes
                if len(weights[name]) % size == 0
            )


def _changes_nothing(rehearsal: Rehearsal, folds: list[Fold]) -> bool:
    """Powers of two lose no bit, and are large enough here to run into any clamp."""
    stand_ins, norms, rows, columns = rehearsal.stand_ins, {}, {}, dict[str, Tensor]()
    for fold in folds:
        weight, bias = (f"{fold.producer}.{kind}" for kind in ("weight", "bias"))
        produced = stand_ins.weights[weight]
        scales = 2.0 ** torch.randint(-6, 7, produced.shape[:1], generator=torch.Generator().manual_seed(0))
        repeated = scales.view(-1, 1, fold.head_size).expand(-1, fold.repeats, -1).flatten()
        columns |= {f"{module}.weight": repeated for module in fold.consumers}
        if produced.ndim == 2:
            rows[weight] = scales
            continue
        norms[weight] = (produced + fold.offset) / scales - fold.offset
        norms |= {bias: stand_ins.weights[bias] / scales} if bias in stand_ins.weights else {}
    stand_ins.row_scales, stand_ins.column_scales = rows, columns
    try:
        return agree(rehearsal.run_whole(norms), rehearsal.logits)
    finally:
        stand_ins.row_scales = stand_ins.column_scales = {}


def _for_every_expert(fold: Fold, rehearsal: Rehearsal) -> list[Fold]:
    """The rehearsal ran only the first."""

    def siblings(module: str) -> list[str]:
        if not (found := rehearsal.skeleton.expert_of(f"{module}.weight")):
            return [module]
        count = len(rehearsal.skeleton.mixtures[found[0]].down_proj)
        return [f"{found[0]}.{number}.{module_of(found[2])}" for number in range(count)]

    producers, consumers = siblings(fold.producer), [siblings(module) for module in fold.consumers]
    if len(producers) == 1:
        return [replace(fold, consumers=tuple(module for each in consumers for module in each))]
    return [
        replace(fold, producer=one, consumers=tuple(own))
        for one, *own in zip(producers, *consumers, strict=True)
    ]


def find_folds(rehearsal: Rehearsal) -> list[Fold]:
    alike: dict[str, list[Fold]] = defaultdict(list)  # The same guess in every block is checked at once.
    for fold in _guesses(rehearsal):
        alike[re.sub(rf"{re.escape(rehearsal.network.blocks)}\.\d+", "", repr(fold))].append(fold)
    found: dict[tuple[str, ...], Fold] = {}
    for folds in alike.values():
        producers = {fold.producer for fold in found.values()}
        new = [fold for fold in folds if fold.consumers not in found and fold.producer not in producers]
        if new and _changes_nothing(rehearsal, new):
            found |= {fold.consumers: fold for fold in new}
    return [each for fold in found.values() for each in _for_every_expert(fold, rehearsal)]
