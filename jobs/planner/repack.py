"""Plans new headers for a checkpoint: prefixes renamed and towers dropped, with no tensor's bytes changed."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from cluster.errors import InputError
from jobs.planner.model import dropped_on_request, entries_by_name, read_config, side_files
from jobs.planner.request import Inputs
from jobs.policy.rules import matches_nothing
from workers.containers.base import PlannedFile
from workers.containers.safetensors.folder import MODELOPT_FILE, carried_files, index_file, json_file, shard
from workers.containers.safetensors.packed import WEIGHT_PARTS, unpacked_shape
from workers.containers.safetensors.text_only import declares_towers, text_only_config
from workers.data.text import parse_json_object
from workers.model.by_name import FLAT_PREFIXES, is_tower, renamed, spec_from_name
from workers.model.checkpoint import Checkpoint
from workers.model.model import Model
from workers.sources.source import WeightFile
from workers.tensors import TensorEntry

_MODULE_LISTS = ("ignore", "targets", "exclude_modules", "modules_to_not_convert", "ignored_layers")
_MODULE_TABLES = ("quantized_layers", "dynamic")


@dataclass(frozen=True)
class Repack:
    files: list[tuple[WeightFile, PlannedFile]]
    entries: dict[str, TensorEntry]  # By their new names.
    side_files: dict[str, bytes]
    warnings: list[str]

    @property
    def size(self) -> int:
        return sum(file.size for _, file in self.files)


@dataclass(frozen=True)
class _Renaming:
    prefixes: dict[str, str]
    gone: set[str]  # Modules that no tensor is left of.

    def module(self, entry: str) -> str:
        """An entry is a name, a wildcard, or a regular expression with its dots escaped or not."""
        lead = re.match(r"(re:|[-+]:)?\^?", entry)
        start = lead.end() if lead else 0
        escaped = {re.escape(old): re.escape(new) for old, new in self.prefixes.items()}
        return entry[:start] + renamed(entry[start:] + ".", self.prefixes | escaped).removesuffix(".")

    def declaration(self, value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            rename = self.module if key in _MODULE_TABLES else str
            return {rename(name): self.declaration(item, name) for name, item in value.items()}
        if isinstance(value, list) and key in _MODULE_LISTS:
            return [self.module(str(entry)) for entry in value if str(entry) not in self.gone]
        return value


def _prefixes(inputs: Inputs, names: list[str]) -> dict[str, str]:
    recipe = inputs.request.recipe
    prefixes = {old: new for old, _, new in (rule.partition("=") for rule in recipe.rename)}
    for old in prefixes:
        if not any(name.startswith(old) for name in names):
            raise matches_nothing(f"--rename {old}", old, names, "It replaces the start of names.")
    flat = {old: new for old, new in FLAT_PREFIXES.items() if recipe.text_only and old not in prefixes}
    repeated = (re.match(r"((model\.)?language_model\.){2,}", name) for name in names if recipe.text_only)
    longest_first = sorted({found[0] for found in repeated if found}, key=len, reverse=True)
    return prefixes | dict.fromkeys(longest_first, "model.") | flat


def _side_files(inputs: Inputs, config: dict[str, Any], renaming: _Renaming) -> dict[str, bytes]:
    is_text_only, saved = inputs.request.recipe.text_only, side_files(inputs)
    files = carried_files(saved, with_processor=not is_text_only)
    documents = {"config.json": (config, text_only_config(config) if is_text_only else config)}
    if MODELOPT_FILE in saved:
        documents[MODELOPT_FILE] = (parse_json_object(saved[MODELOPT_FILE], MODELOPT_FILE),) * 2
    for name, (before, after) in documents.items():
        after = renaming.declaration(after)
        files[name] = saved[name] if after == before and saved[name].startswith(b"{") else json_file(after)
    return files


def _integer_bits(config: dict[str, Any]) -> dict[str, int]:
    """By compressed-tensors' targets. Shapes alone cannot tell packed bytes from pairs of four bits."""
    try:
        groups = config["quantization_config"]["config_groups"].values()
        return {
            name: 8 if each["weights"]["num_bits"] == 8 else 4 for each in groups for name in each["targets"]
        }
    except (KeyError, TypeError, AttributeError):
        return {}


def _as_matrices(entries: dict[str, TensorEntry], bits: dict[str, int]) -> Iterator[TensorEntry]:
    """For counting parameters: packed codes as the weights that they stand for, and no scales."""
    for name, entry in entries.items():
        module, _, part = name.rpartition(".")
        parts = {each: entries[f"{module}.{each}"] for each in WEIGHT_PARTS if f"{module}.{each}" in entries}
        shape = unpacked_shape(parts, bits.get(entry.name.rpartition(".")[0], bits.get("Linear", 4)))
        if shape is None or part == "bias":
            yield entry
        elif part in ("weight", "weight_packed"):
            yield entry.model_copy(update={"shape": shape})


def plan_repack(inputs: Inputs) -> tuple[Model, Repack]:
    source, recipe = inputs.request.source, inputs.request.recipe
    if source.gguf_metadata:
        raise InputError(f"{source.id} is a GGUF. Only safetensors checkpoints are repacked.")
    if source.adapter:
        raise InputError(
            f"{source.id} has an adapter, and a repack changes no tensor. To merge it, use `submit quantize`."
        )
    if not (recipe.rename or recipe.text_only or recipe.drop_tensors):
        raise InputError("There is nothing to change. Pass --rename, --text-only or --drop-tensors.")
    if recipe.attach or recipe.mmproj:
        raise InputError("A repack attaches no files. Put them in the folder that `releases pull` writes.")
    config, found = read_config(inputs), entries_by_name(source)
    dropped = dropped_on_request(found, recipe.drop_tensors)
    dropped |= {
        name: "left out of a text-only checkpoint" for name in found if recipe.text_only and is_tower(name)
    }
    prefixes = _prefixes(inputs, [name for name in found if name not in dropped])
    entries: dict[str, TensorEntry] = {}
    for entry in (entry for name, entry in found.items() if name not in dropped):
        if (other := entries.setdefault(name := renamed(entry.name, prefixes), entry)) is not entry:
            raise InputError(f"{entry.name} and {other.name} would both be called {name}. Rename them apart.")
    if not entries:
        raise InputError("No tensor would be left. Drop fewer.")
    new_names = {entry.name: name for name, entry in entries.items()}
    shards = [
        (file, shard(file.name, table))
        for file in source.weights
        if (table := [(new_names[e.name], e.type, e.shape) for e in file.tensors if e.name in new_names])
    ]
    modules = {name.rpartition(".")[0] for name in dropped} - {name.rpartition(".")[0] for name in new_names}
    beside = _side_files(inputs, config, _Renaming(prefixes, modules)) | index_file(
        [each for _, each in shards]
    )
    lost = [name for name in dropped if spec_from_name(found[name]).block is not None]
    warnings = [f"{lost[0]} belongs to a block that the config may still call for."] if lost else []
    if (
        declares_towers(config)
        and not recipe.text_only
        and not any(name.startswith(tuple(FLAT_PREFIXES)) for name in entries)
    ):
        warnings.append(
            "The config still declares a multimodal class, which may need nested names. See --text-only."
        )
    checkpoint = Checkpoint(
        [spec_from_name(entry) for entry in _as_matrices(entries, _integer_bits(config))],
        found,
        dropped=dropped,
    )
    return Model(source, side_files(inputs), checkpoint, {}, config), Repack(
        shards, entries, beside, warnings
    )
