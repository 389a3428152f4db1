"""Each tensor's name and form in GGUF: from the `gguf` package's table, and the model's family."""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cache, lru_cache
from typing import TYPE_CHECKING

from gguf import MODEL_ARCH_NAMES, TensorNameMap, get_tensor_name_map

from workers.containers.base import Slot
from workers.containers.gguf.families import FAMILIES
from workers.containers.gguf.families.base import Family
from workers.containers.gguf.transforms import Transform
from workers.model.model import Model
from workers.model.specs import Part, Role, TensorSpec, module_of

if TYPE_CHECKING:
    from workers.model.description import Description

_SUFFIXES = (".weight", ".bias")


def stem_of(name: str) -> str:
    """`attn_q` for `blk.3.attn_q.weight`."""
    return re.sub(r"^blk\.\d+\.|\.(weight|bias)$", "", name)


def family_of(description: "Description") -> Family | None:
    kind = FAMILIES.get(description.config.model_type)
    return kind(description.config) if kind else None


@cache
def _table(architecture: str) -> TensorNameMap:
    return get_tensor_name_map(next(key for key, name in MODEL_ARCH_NAMES.items() if name == architecture), 1)


def _in_block(family: Family, blocks: str, within: str) -> str | None:
    within = re.sub(r"^.*\bexperts\.\d+\.", "mlp.experts.", within)
    found = (
        _table(family.name).get_name(f"{each}.0.{within}", _SUFFIXES) for each in ("model.layers", blocks)
    )
    return family.names.get(within) or next((name.removeprefix("blk.0.") for name in found if name), None)


def _name(spec: TensorSpec, family: Family, description: "Description") -> tuple[str | None, int | None]:
    """The name without its block, and the block."""
    network = description.network
    if spec.part == Part.PREDICTION:
        within = family.prediction_name(spec.name)
        return within and _in_block(family, network.blocks, within), network.block_count
    if spec.block is not None:
        within = spec.name.removeprefix(f"{network.blocks}.{spec.block}.")
        return _in_block(family, network.blocks, within), spec.block
    if spec.name not in description.specs:
        return None, None
    flat = spec.name.replace(f"{module_of(network.blocks)}.", "model.")
    return next(
        filter(None, (_table(family.name).get_name(n, _SUFFIXES) for n in (spec.name, flat))), None
    ), None


def _slot(spec: TensorSpec, name: str, transform: Transform | None, family: Family | None) -> Slot:
    no_scale_because = None
    if family is None:
        no_scale_because = "llama.cpp may ignore it in this architecture"
    elif spec.role in (Role.EMBEDDING, Role.ROUTER) or stem_of(name) in family.unscaled_stems():
        no_scale_because = "llama.cpp would refuse, ignore or misapply it here"
    return Slot(spec, name, transform, spec.expert is not None, no_scale_because)


def named_slots(specs: Iterable[TensorSpec], family: Family, description: "Description") -> dict[str, Slot]:
    """Leaves out the tensors that the family has no name for."""
    slots, transforms = {}, family.transforms()
    for spec in specs:
        within, block = _name(spec, family, description)
        if within:
            name = within if block is None else f"blk.{block}.{within}"
            slots[spec.name] = _slot(replace(spec, block=block), name, transforms.get(stem_of(name)), family)
    return slots


@lru_cache(maxsize=1)
def gguf_slots(model: Model) -> dict[str, Slot]:
    """By TensorSpec.name. Empty for a safetensors source of a family that we do not write."""
    family = family_of(model.description) if model.can_run else None
    if not model.header:
        specs = [*model.tensors, *model.checkpoint.others]
        return named_slots(specs, family, model.description) if family else {}
    names = {spec: model.source_name(spec).partition("[")[0] for spec in model.tensors}
    return {s.name: _slot(s, name, model.source_transforms.get(s.name), family) for s, name in names.items()}
