"""Finds each of a model's tensors in a safetensors checkpoint, by the rules that transformers loads with."""

import re
from collections.abc import Mapping
from dataclasses import replace

import torch

from cluster.errors import InputError
from workers.model import library
from workers.model.by_name import FLAT_PREFIXES, renamed, spec_from_name
from workers.model.checkpoint import Checkpoint, check_complete, check_shapes, no_place_for
from workers.model.description import Description
from workers.model.experts import expert_shapes, holds_interleaved, holds_transposed
from workers.model.network import Unstreamable
from workers.model.specs import Part, Role, TensorSpec, module_of
from workers.model.stacks import cut_apart, cuts_by_shape, expert_name, is_stack, unstack, with_cuts
from workers.tensors import TensorEntry

_BUFFERS = r"rotary_emb\.inv_freq$|\.position_ids$|\.(attn|attention)\.(masked_)?bias$"
_ON_EXPERTS = {"MergeModulelist", "Concatenate", "Transpose", "Interleave"}
_ON_WHOLE_ROWS = {"Chunk", "Split", "Concatenate", "Interleave", "PermuteForRope"}


class _Matching:
    def __init__(self, description: Description, model: str) -> None:
        self._description, self._skeleton, self._model = description, description.skeleton, model
        self.found = Checkpoint([], {})
        self.tied_copy: TensorEntry | None = None
        self.converted: dict[str, library.Destination] = {}  # What loading joins, splits or reorders.
        self.left: dict[str, TensorEntry] = {}
        self.in_towers: set[str] = set()

    def _spellings(self, name: str) -> list[str]:
        """People save a language model under flat or nested names, whatever its config declares."""
        nested = module_of(self._description.network.blocks) + "."
        return [name, renamed(name, FLAT_PREFIXES), renamed(name, {"model.": nested})]

    def add(self, entry: TensorEntry) -> None:
        destinations = (
            (each, self._skeleton.loading.destination(each)) for each in self._spellings(entry.name)
        )
        spelling, to = next((pair for pair in destinations if pair[1]), (entry.name, None))
        if to is None and entry.name in self._description.specs:  # An expert, under the name that we write.
            self._hold(entry.name, entry)
        elif to is None and re.search(_BUFFERS, entry.name):
            self.found.dropped[entry.name] = "a buffer that runtimes compute"
        elif to is None:
            self.left[entry.name] = entry
        elif (
            mixture := module_of(to.name)
        ) in self._skeleton.mixtures and to.name not in self._description.shapes:
            self._add_experts(entry, spelling, to, mixture)
        elif (name := self._skeleton.tied[to.name][0]) not in self._description.specs:
            self.left[entry.name] = entry
            self.in_towers |= {entry.name} if self._description.has_towers else set()
        elif to.operations:
            self.converted[spelling] = to
            self._hold(spelling, entry, spelling)
        else:
            if library.is_transposed(self._skeleton.module(module_of(name))) and len(entry.shape) == 2:
                self.found.cuts[entry.name] = (entry,) = cut_apart(entry, [entry.name], is_transposed=True)
            # A checkpoint of the base model alone lacks its prefix, and runtimes want it.
            self._hold(name, entry, name if name.endswith(f".{spelling}") else spelling)

    def _hold(self, name: str, entry: TensorEntry, spelling: str | None = None) -> None:
        if (other := self.found.entries.setdefault(name, entry)) is entry:
            self.found.respelled.update({entry.name: spelling} if spelling and spelling != entry.name else {})
        elif len(self._skeleton.tied.get(name, ())) > 1:
            self.found.dropped[entry.name] = "a copy of a tensor that it is tied to"
            self.tied_copy = entry if name == self._description.network.head_weight else self.tied_copy
        else:
            raise InputError(
                f"{self._model} holds {entry.name} as {other.name} too. Remove the stale weights file."
            )

    def _add_experts(self, entry: TensorEntry, spelling: str, to: library.Destination, name: str) -> None:
        mixture, last = self._skeleton.mixtures[name], to.name.rpartition(".")[2]
        if not (
            to.operations.keys() <= _ON_EXPERTS and is_stack(entry) | ("MergeModulelist" in to.operations)
        ):
            raise Unstreamable(
                f"{self._model} is not supported: {entry.name} holds experts in an unknown form."
            )
        parts = list(expert_shapes(mixture, last))
        parts = [parts[to.sources.index(str(to.pattern))]] if "Concatenate" in to.operations else parts
        turn = to.operations.get("Transpose")
        is_turned = turn is not None and not (
            turn.check_dims and entry.shape == mixture.get_parameter(last).shape
        )
        layout = {
            "is_transposed": holds_transposed(mixture) != is_turned and not last.endswith("bias"),
            "is_interleaved": holds_interleaved(mixture) != ("Interleave" in to.operations),
        }
        is_apart = "MergeModulelist" in to.operations
        runs = (
            {int(re.findall(r"\.(\d+)\.", spelling)[-1]): entry}
            if is_apart
            else dict(enumerate(unstack(entry)))
        )
        cuts = self.found.cuts[entry.name] = []
        for number, run in runs.items():
            names = [entry.name] if is_apart else [expert_name(entry.name, number, part) for part in parts]
            for part, piece in zip(parts, cut_apart(run, names, **layout), strict=True):
                cuts.append(piece)
                self._hold(
                    f"{name}.{number}.{part}",
                    piece,
                    spelling if is_apart else expert_name(spelling, number, part),
                )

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
        empty = {name: torch.empty(entries[name].shape, device="meta") for name in self.converted}
        made = {
            name: TensorEntry(name=name, type="F32", shape=tensor.shape, offset=0, size=0)
            for name, tensor in self._skeleton.loading.convert(empty).items()
        }
        plain = {name: entry for name, entry in entries.items() if name not in self.converted}
        needed = (name for name in specs if self._description.is_used(name))
        check_complete([name for name in needed if name not in plain and name not in made], self._model)
        check_shapes(self._description.shapes, plain | made, self._model)
        if surplus := [entry.name for name, entry in plain.items() if name not in specs]:
            raise no_place_for(surplus, self._model, self._description.config.model_type)
        return [spec for name, spec in specs.items() if name in plain] + list(
            map(self._converted_spec, self.converted)
        )

    def other(self, entry: TensorEntry, saved_blocks: set[str]) -> TensorSpec:
        """A tensor that the language model does not hold."""
        spec, config = spec_from_name(entry), self._description.config
        part: Part | None = spec.part if spec.part in (Part.TOWER, Part.PREDICTION) else Part.OUTSIDE
        part = Part.TOWER if entry.name in self.in_towers else part
        if (found := re.match(r"(.*?)\.(\d+)\.", entry.name)) and found[1] in saved_blocks:
            is_beyond = int(found[2]) >= self._description.network.block_count
            is_expected = library.is_left_out_on_loading(self._skeleton.model, entry.name)
            if not (is_expected or (is_beyond and getattr(config, "num_nextn_predict_layers", False))):
                raise no_place_for([entry.name], self._model, config.model_type)
            part = Part.PREDICTION if is_beyond else Part.UNUSED
        return replace(spec, block=None, part=part)


def match_safetensors(entries: Mapping[str, TensorEntry], description: Description, model: str) -> Checkpoint:
    matching = _Matching(description, model)
    # The head goes last, so that of two tied tensors it is the one that is taken for a copy.
    for entry in sorted(entries.values(), key=lambda entry: spec_from_name(entry).role == Role.HEAD):
        matching.add(entry)
    found, tensors = matching.found, matching.tensors()
    saved_blocks = {
        re.split(r"\.\d+\.", found.entries[s.name].name)[0] for s in tensors if s.block is not None
    }
    cuts = cuts_by_shape(matching.left)
    left = with_cuts(matching.left, cuts)
    return replace(
        found,
        tensors=tensors,
        entries=found.entries | left,
        others=[matching.other(entry, saved_blocks) for entry in left.values()],
        cuts=found.cuts | cuts,
        tied_copy=matching.tied_copy,
    )
