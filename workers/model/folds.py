"""Finds where AWQ's scales can be folded: it guesses from a rehearsal, and keeps what changes no logit."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from workers.model.network import Network
from workers.model.rehearsal import Rehearsal, agree
from workers.model.specs import Fold, module_of
from workers.model.stand_ins import checksum


def _guesses(rehearsal: Rehearsal, network: Network) -> Iterator[Fold]:
    """For each input in a block, what may have made it: a norm, or else a matrix beside its readers."""
    weights = {module_of(n): each for n, each in rehearsal.stand_ins.weights.items() if n.endswith(".weight")}
    norms = {
        checksum(result): name
        for name, result in rehearsal.results
        if isinstance(result, Tensor) and name in weights and weights[name].ndim == 1
    }
    readers, matrices_in = defaultdict(list), defaultdict(list)
    for name, read in rehearsal.inputs.items():
        if name.endswith(".weight") and network.block_of(name) is not None:
            readers[network.block_of(name), read].append(module := module_of(name))
            matrices_in[module_of(module)].append(module)
    for (block, read), consumers in readers.items():
        columns, parent = weights[consumers[0]].shape[1], module_of(consumers[0])
        if (norm := norms.get(read)) and len(weights[norm]) == columns and network.block_of(norm) == block:
            yield from (Fold(norm, tuple(consumers), offset=offset) for offset in (0, 1))
            continue
        for matrix in reversed(matrices_in[parent][: matrices_in[parent].index(consumers[0])]):
            repeats, rest = divmod(columns, rows := len(weights[matrix]))
            head_size = 1 if repeats == 1 else getattr(rehearsal.skeleton.module(parent), "head_dim", None)
            if not rest and head_size and rows % head_size == 0:
                yield Fold(matrix, tuple(consumers), head_size, repeats)


def _changes_nothing(rehearsal: Rehearsal, folds: list[Fold]) -> bool:
    """Powers of two lose no bit, and are large enough here to run into any clamp."""
    stand_ins, norms = rehearsal.stand_ins, {}
    for fold in folds:
        weight, bias = f"{fold.producer}.weight", f"{fold.producer}.bias"
        produced = stand_ins.weights[weight]
        scales = 2.0 ** torch.randint(-6, 7, produced.shape[:1], generator=torch.Generator().manual_seed(0))
        repeated = scales.view(-1, 1, fold.head_size).expand(-1, fold.repeats, -1).flatten()
        stand_ins.column_scales |= {f"{module}.weight": repeated for module in fold.consumers}
        if produced.ndim == 2:
            stand_ins.row_scales[weight] = scales
        else:
            norms[weight] = (produced + fold.offset) / scales - fold.offset
            norms |= {bias: stand_ins.weights[bias] / scales} if bias in stand_ins.weights else {}
    logits = rehearsal.run_whole(norms)
    stand_ins.row_scales, stand_ins.column_scales = {}, {}
    return agree(logits, rehearsal.logits)


def _for_every_expert(fold: Fold, rehearsal: Rehearsal) -> list[Fold]:
    """The rehearsal ran only the first."""
    producers, *consumers = map(rehearsal.skeleton.in_every_expert, (fold.producer, *fold.consumers))
    if len(producers) == 1:
        return [replace(fold, consumers=tuple(module for each in consumers for module in each))]
    own = zip(producers, *consumers, strict=True)
    return [replace(fold, producer=producer, consumers=tuple(rest)) for producer, *rest in own]


def find_folds(rehearsal: Rehearsal, network: Network) -> list[Fold]:
    alike: dict[str, list[Fold]] = defaultdict(list)  # The same guess in every block is checked at once.
    for fold in _guesses(rehearsal, network):
        alike[re.sub(rf"{re.escape(network.blocks)}\.\d+", "", repr(fold))].append(fold)
    found: dict[tuple[str, ...], Fold] = {}
    for folds in alike.values():
        producers = {fold.producer for fold in found.values()}
        new = [fold for fold in folds if fold.consumers not in found and fold.producer not in producers]
        if new and _changes_nothing(rehearsal, new):
            found |= {fold.consumers: fold for fold in new}
    return [each for fold in found.values() for each in _for_every_expert(fold, rehearsal)]
