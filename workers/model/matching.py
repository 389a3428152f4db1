"""Finds each of a model's tensors in a safetensors checkpoint, by the rules that transformers loads with."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from cluster.errors import InputError
from workers.model import library
from workers.model.by_name import FLAT_PREFIXES, renamed, spec_from_name, unnested
from workers.model.checkpoint import NOT_IN_CONFIG, Checkpoint, check_complete, check_shapes, no_place_for
from workers.model.config import has_tower_settings
from workers.model.description import Description
from workers.model.experts import saved_experts
from workers.model.network import Unstreamable
from workers.model.specs import Part, Role, TensorSpec, module_of
from workers.model.stacks import cut_apart, cuts_by_shape, with_cuts
from workers.tensors import TensorEntry

_BUFFERS = r"rotary_emb\.inv_freq$|\.position_ids$|\.(attn|attention)\.(masked_)?bias$"
_TRAINERS_HEADS = r"(v_head|value_head|score|classifier)\."
_ON_WHOLE_ROWS = {"Chunk", "Split", "Concatenate", "Interleave", "PermuteForRope"}


def _before_block(name: str) -> str:
    return re.split(r"\.\d+\.", name)[0]


class _Matching:
    def __init__(self, description: Description, model: str) -> None:
        self._description, self._skeleton, self._model = description, description.skeleton, model
        self.found = Checkpoint([], {})
        self.converted: dict[str, library.Destination] = {}  # What loading joins, splits or reorders.
        self.left: dict[str, TensorEntry] = {}  # What the language model has no use for.

    def _destination(self, name: str) -> tuple[str, library.Destination | None]:
        """People save a language model under flat or nested names, whatever its config declares."""
        nested = module_of(self._description.network.blocks) + "."
        once = unnested(name)
        for spelling in (name, once, renamed(once, FLAT_PREFIXES), renamed(name, {"model.": nested})):
            if to := self._skeleton.loading.destination(spelling):
                return spelling, to
        return name, None

    def add(self, entry: TensorEntry) -> None:
        spelling, to = self._destination(entry.name)
        name = self._skeleton.tied[to.name][0] if to else entry.name
        if to and module_of(name) in self._skeleton.mixtures and name not in self._skeleton.shapes:
            experts = saved_experts(self._skeleton.mixtures[module_of(name)], entry, to)
            self.found.cuts[entry.name] = list(experts.values())
            for part, piece in experts.items():
                spelled = renamed(piece.name, {_before_block(entry.name): _before_block(spelling)})
                self._hold(f"{module_of(name)}.{part}", piece, spelled)
        elif not to and re.search(_BUFFERS, name):
            self.found.dropped[name] = "a buffer that runtimes compute"
        elif name not in self._description.specs:
            self.left[entry.name] = entry
        elif to and to.operations:
            self.converted[spelling] = to
            self._hold(spelling, entry, spelling)
        else:
            if library.is_transposed(self._skeleton.module(module_of(name))) and len(entry.shape) == 2:
                self.found.cuts[entry.name] = (entry,) = cut_apart(entry, [entry.name], is_transposed=True)
            # A checkpoint of the base model alone lacks its prefix, and runtimes want it.
            # They also want tied embeddings under their own name, though only the head was saved.
            is_respelled = name.endswith(f".{spelling}") or (to and to.name != name)
            self._hold(name, entry, name if is_respelled else spelling)

    def _hold(self, name: str, entry: TensorEntry, spelling: str) -> None:
        if (other := self.found.entries.setdefault(name, entry)) is entry:
            self.found.spellings[entry.name] = spelling
        elif len(self._skeleton.tied.get(name, ())) > 1:
            self.found.dropped[entry.name] = "a copy of a tensor that it is tied to"
            self.found.tied_copies[other.name] = entry
        else:
            raise InputError(f"{self._model} holds {entry.name} as {other.name} too. Remove the stale one.")

    def _converted_spec(self, name: str) -> TensorSpec:
        """The runner converts it for each use, so that a release keeps the layout that runtimes expect."""
        to, shape = self.converted[name], self.found.entries[name].shape
        spec = self._description.specs[self._skeleton.tied[to.name][0]]
        if self._description.network.is_read_by_rows(spec.name):
            raise Unstreamable(f"{self._model} is not supported: {name} is not saved as the model uses it.")
        keeps_columns = to.operations.keys() <= _ON_WHOLE_ROWS and shape[1:] == spec.shape[1:]
        return replace(spec, name=name, shape=shape, role=spec.role if keeps_columns else Role.VECTOR)

    def tensors(self) -> list[TensorSpec]:
        specs, entries = self._description.specs, self.found.entries
        plain = {name: entry for name, entry in entries.items() if name not in self.converted}
        empty = {name: torch.empty(entries[name].shape, device="meta") for name in self.converted}
        held = {name: (name, tuple(t.shape)) for name, t in self._skeleton.loading.convert(empty).items()}
        held |= {name: (entry.name, entry.shape) for name, entry in plain.items()}
        needed = (name for name, spec in specs.items() if spec.part != Part.UNUSED)
        check_complete([name for name in needed if name not in held], self._model)
        if surplus := [saved for name, (saved, _) in held.items() if name not in specs]:
            raise no_place_for(surplus, self._model, self._description.config.model_type)
        check_shapes(((*held[name], specs[name].shape) for name in held), self._model)
        return [*(specs[name] for name in specs if name in plain), *map(self._converted_spec, self.converted)]

    def other(self, entry: TensorEntry, saved_blocks: set[str], may_have_towers: bool) -> TensorSpec | None:
        """A tensor that the language model does not hold. None if transformers would warn, and ignore it."""
        spec, config = spec_from_name(entry), self._description.config
        part: Part | None = spec.part if spec.part in (Part.TOWER, Part.PREDICTION) else Part.OUTSIDE
        if self._description.has_towers and self._skeleton.loading.destination(entry.name):
            part = Part.TOWER
        elif (found := re.match(r"(.*?)\.(\d+)\.", entry.name)) and found[1] in saved_blocks:
            is_beyond = int(found[2]) >= self._description.network.block_count
            is_expected = library.is_left_out_on_loading(self._skeleton.model, entry.name)
            if not (is_expected or (is_beyond and getattr(config, "num_nextn_predict_layers", False))):
                return None
            part = Part.PREDICTION if is_beyond else Part.UNUSED
        elif part == Part.OUTSIDE and not self._skeleton.loading.destination(entry.name):
            # Towers are built without their settings, so a checkpoint's may have more than ours.
            is_expected = library.is_left_out_on_loading(self._skeleton.model, entry.name)
            if not (is_expected or may_have_towers) or re.match(_TRAINERS_HEADS, entry.name):
                return None
        return replace(spec, block=None, part=part)


def match_safetensors(
    entries: Mapping[str, TensorEntry], description: Description, model: str, config: dict[str, Any]
) -> Checkpoint:
    matching = _Matching(description, model)
    # The head goes last, so that of two tied tensors it is the one that is taken for a copy.
    for name in sorted(entries, key=lambda name: "head" in name):
        matching.add(entries[name])
    found, tensors = matching.found, matching.tensors()
    saved_blocks = {_before_block(found.entries[s.name].name) for s in tensors if s.block is not None}
    left = with_cuts(matching.left, cuts := cuts_by_shape(matching.left))
    may_have_towers = has_tower_settings(config)
    specs = {name: matching.other(entry, saved_blocks, may_have_towers) for name, entry in left.items()}
    if (ignored := [name for name, spec in specs.items() if spec is None]) and "auto_map" in config:
        raise no_place_for(ignored, model, description.config.model_type)
    return replace(
        found,
        tensors=tensors,
        entries=found.entries | {name: entry for name, entry in left.items() if specs[name]},
        others=list(filter(None, specs.values())),
        cuts=found.cuts | cuts,
        dropped=found.dropped | dict.fromkeys(ignored, NOT_IN_CONFIG),
    )
