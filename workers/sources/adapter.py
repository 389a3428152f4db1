"""What a LoRA adapter, as peft saves it, does to each tensor of its base."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from cluster.errors import InputError
from workers.bounded import OverLimit, bounded
from workers.data.text import parse_json_object
from workers.model.by_name import FLAT_PREFIXES, renamed, role_from_name, unnested
from workers.model.specs import Role
from workers.sources.source import Source
from workers.tensors import FLOAT_TYPES, TensorEntry

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
HEAD = "lm_head.weight"
_OTHER_KINDS = (
    r"alora_invocation_tokens|layer_replication|target_parameters|trainable_token_indices"
    r"|use_(?!dora|rslora)\w+|(?!eva_|runtime_)\w+_config"
)
# Any other way to begin changes the base too, and the adapter is then no use on the base as it was saved.
_PLAIN_BEGINNINGS = (True, False, None, "gaussian", "eva", "orthogonal")
# What follows a module's name: the module's tensor that it changes, and its part in that.
_PARTS = {
    "lora_A.weight": ("weight", "down"),
    "lora_B.weight": ("weight", "up"),
    "lora_B.bias": ("bias", "added"),
    "lora_embedding_A": ("weight", "rows"),
    "lora_embedding_B": ("weight", "columns"),
    "lora_magnitude_vector": ("weight", "magnitude"),
    "lora_magnitude_vector.weight": ("weight", "magnitude"),
    "base_layer.weight": ("weight", "start"),
    "base_layer.bias": ("bias", "start"),
}


@dataclass(frozen=True)
class Merge:
    """start + scale * (up @ down, or (columns @ rows).T, or added). DoRA then gives each row a magnitude."""

    parts: dict[str, TensorEntry]
    type: str  # The base's, as after peft's merge.
    scale: float = 1


def cannot_merge(adapter: str, why: str) -> InputError:
    return InputError(
        f"The adapter {adapter} cannot be merged: {why}. Merge it with peft's merge_and_unload(), "
        "and give the model that you then save."
    )


def read_adapter_config(data: bytes, adapter: str) -> dict[str, Any]:
    settings = parse_json_object(data, f"{ADAPTER_CONFIG} of {adapter}")
    if str(kind := settings.get("peft_type")).upper() != "LORA":
        raise cannot_merge(adapter, f"it is of the kind {kind}, not LoRA")
    if others := [key for key, value in settings.items() if value and re.fullmatch(_OTHER_KINDS, key)]:
        raise cannot_merge(adapter, f"it sets {others[0]}")
    if (beginning := settings.get("init_lora_weights")) not in _PLAIN_BEGINNINGS:
        raise cannot_merge(adapter, f"init_lora_weights is {beginning}, which changes the base as well")
    return settings


def _bare(name: str) -> str:
    """A name without the prefixes that depend on which class saved it."""
    return re.sub(r"^(model|transformer)\.", "", renamed(unnested(name), FLAT_PREFIXES))


def _by_target(tensors: Iterable[TensorEntry]) -> dict[str, dict[str, TensorEntry]]:
    """A tensor with no known ending replaces the base's, as those of `modules_to_save` do.

    peft may save such a module's original beside it, which nothing then uses.
    """
    targets: dict[str, dict[str, TensorEntry]] = defaultdict(dict)
    for entry in (entry for entry in tensors if ".original_module." not in entry.name):
        name, part = entry.name.removeprefix("base_model.model.").replace(".modules_to_save.", "."), "start"
        if ending := next((ending for ending in _PARTS if name.endswith(f".{ending}")), None):
            name, part = name.removesuffix(ending) + _PARTS[ending][0], _PARTS[ending][1]
        targets[name][part] = entry
    return targets


def _settings_of(modules: list[str], settings: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    """Each module's rank and alpha. The first pattern that matches the end of its name counts."""

    def setting(module: str, patterns: str, usual: str) -> Any:
        listed = settings.get(patterns) or {}
        matching = (value for key, value in listed.items() if re.match(rf"(.*\.)?({key})$", module))
        return next(matching, settings.get(usual, 8))

    found = ((setting(m, "rank_pattern", "r"), setting(m, "alpha_pattern", "lora_alpha")) for m in modules)
    return list(
        bounded(found, 0.01) if settings.get("rank_pattern") or settings.get("alpha_pattern") else found
    )


def _scales(targets: Iterable[str], settings: Mapping[str, Any], adapter: str) -> list[float]:
    try:
        pairs = _settings_of([name.rpartition(".")[0] for name in targets], settings)
        return [alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank) for rank, alpha in pairs]
    except OverLimit as error:
        raise InputError(f"A pattern in {ADAPTER_CONFIG} of {adapter} {error}. Correct it.") from None
    except (re.error, AttributeError, TypeError, ValueError, ArithmeticError) as error:
        raise InputError(
            f"{ADAPTER_CONFIG} of {adapter} has a wrong rank or alpha ({error}). Correct it."
        ) from None


def plan_merges(
    source: Source, base: Mapping[str, TensorEntry], settings: Mapping[str, Any]
) -> tuple[dict[str, TensorEntry], dict[str, Merge]]:
    """Return the tensors as they will be once merged, and how each that changes is made.

    `base` are those that are kept. What the adapter does to the others is dropped with them.
    """
    adapter, (*files, own) = source.id, source.weights
    dropped = {_bare(entry.name) for file in files for entry in file.tensors} - set(map(_bare, base))
    entries, names, merges = dict(base), {_bare(name): name for name in base}, dict[str, Merge]()
    targets = {name: parts for name, parts in _by_target(own.tensors).items() if _bare(name) not in dropped}
    roles = {name: role_from_name(name, entry.shape) for name, entry in base.items()}
    tables = [entry for name, entry in base.items() if roles[name] == Role.EMBEDDING]
    table = max(tables, key=lambda entry: entry.shape[0], default=None)
    # A tied head is saved only as the embeddings, and an adapter may change either of the two alone.
    if table and Role.HEAD not in roles.values() and {_bare(table.name), HEAD} & set(map(_bare, targets)):
        entries[HEAD] = table.model_copy(update={"name": HEAD})
        names[HEAD], merges[HEAD] = HEAD, Merge({"start": table}, table.type)
    for (target, parts), scale in zip(targets.items(), _scales(targets, settings, adapter), strict=True):
        if (name := names.get(_bare(target))) is None:
            raise cannot_merge(adapter, f"its base has no tensor for {next(iter(parts.values())).name}")
        if odd := next((e for e in [entries[name], *parts.values()] if e.type not in FLOAT_TYPES), None):
            raise cannot_merge(adapter, f"{odd.name} is {odd.type}")
        start = parts.get("start") or (merges[name].parts["start"] if name in merges else base[name])
        if roles.get(name, Role.HEAD) in (Role.EMBEDDING, Role.HEAD) and start.shape:  # It may add tokens.
            entries[name] = entries[name].model_copy(
                update={"shape": (start.shape[0], entries[name].shape[1])}
            )
        merges[name] = Merge(parts | {"start": start}, entries[name].type, scale)
    return entries, merges


def check_merge(merge: Merge, held: TensorEntry, adapter: str) -> None:
    """`held` is the tensor as the store will hold it: a matrix as [outputs, inputs]."""
    shapes = {part: entry.shape for part, entry in merge.parts.items()}
    if merge.parts["start"].name == held.name:
        shapes["start"] = held.shape
    elif held.cut:
        raise cannot_merge(adapter, f"it replaces {held.name}, which is saved transposed")
    rows, columns = (*held.shape, 0, 0)[:2]
    rank = next(iter(shapes.get("down") or shapes.get("rows") or ()), 0)
    plain: dict[str, tuple[int, ...]] = {"down": (rank, columns), "up": (rows, rank)}
    forms: list[dict[str, tuple[int, ...]]] = [
        {},
        {"added": held.shape},
        {"rows": (rank, rows), "columns": (columns, rank)},
        plain,
    ]
    forms.append(plain | {"magnitude": (rows,)})
    if shapes not in [form | {"start": held.shape} for form in forms] or len(held.shape) > 2:
        found = ", ".join(
            f"{entry.name} {list(entry.shape)}" for entry in merge.parts.values() if entry.name != held.name
        )
        raise InputError(
            f"The adapter {adapter} does not fit {held.name} {list(held.shape)}: it has {found}. "
            "Check that this is the base that it was trained on."
        )
