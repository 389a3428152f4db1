"""Each tensor's name and form in GGUF: from the `gguf` package's table, and the model's family."""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cache, lru_cache
from typing import TYPE_CHECKING

from gguf import MODEL_ARCH_NAMES, TensorNameMap, get_tensor_name_map

from workers.containers.base import Slot
from workers.containers.gguf.families import FAMILIES
from workers.containers.gguf.families.base import SCALED_STEMS, Family
from workers.containers.gguf.transforms import Share, Transform
from workers.model.model import Model
from workers.model.specs import Part, TensorSpec, module_of

if TYPE_CHECKING:
    from workers.model.description import Description

_SUFFIXES = (".weight", ".bias")


def stem_of(name: str) -> str:
    """`attn_q` for `blk.3.attn_q.weight`."""
    return re.sub(r"^blk\.\d+\.|\.(weight|bias)$", "", name)


def family_of(model: Model) -> Family | None:
    kind = FAMILIES.get(model.description.config.model_type) if model.can_run else None
    return kind(model.description, model.config) if kind else None


@cache
def _table(architecture: str) -> TensorNameMap:
    return get_tensor_name_map(next(key for key, name in MODEL_ARCH_NAMES.items() if name == architecture), 1)


def _listed(family: Family, *spellings: str) -> str | None:
    return next(filter(None, (_table(family.name).get_name(name, _SUFFIXES) for name in spellings)), None)


def _names(spec: TensorSpec, family: Family, description: "Description") -> dict[str, Share | None]:
    """Its names without their block. Where it has several, each has a share of its rows."""
    network, within = description.network, None
    if spec.part == Part.PREDICTION:
        within = family.prediction_name(spec.name)
    elif spec.name not in description.specs:
        return {}
    elif spec.block is None:
        flat = spec.name.replace(f"{module_of(network.blocks)}.", f"{family.prefix}.")
        return dict.fromkeys(filter(None, [_listed(family, spec.name, flat)]))
    else:
        within = spec.name.removeprefix(f"{network.blocks}.{spec.block}.")
    if not within:
        return {}
    within = re.sub(r"^.*\bexperts\.\d+\.", "mlp.experts.", within)
    if expert := re.fullmatch(r"mlp\.experts\.(gate|up|down)_proj\.(\w+)", within):
        return {f"ffn_{expert[1]}_exps.{expert[2]}": None}
    if shares := family.shares().get(module_of(within)):
        return {f"{stem}.{within.rpartition('.')[2]}": share for stem, share in shares.items()}
    listed = _listed(
        family,
        *(f"{each}.0.{within}" for each in (f"{family.prefix}.layers", "model.layers", network.blocks)),
    )
    return dict.fromkeys(
        filter(None, [family.names.get(within) or (listed and listed.removeprefix("blk.0."))])
    )


def _slot(spec: TensorSpec, name: str, transform: Transform | None, family: Family | None) -> Slot:
    no_scale_because = None
    if family is None:
        no_scale_because = "llama.cpp may ignore it in this architecture"
    elif spec.part == Part.PREDICTION:
        no_scale_because = "newer builds of llama.cpp refuse one in an MTP layer that they skip"
    elif stem_of(name) not in SCALED_STEMS or stem_of(name) in family.unscaled_stems():
        no_scale_because = "llama.cpp would refuse, ignore or misapply it here"
    return Slot(spec, name, transform, spec.expert is not None, no_scale_because)


def named_slots(specs: Iterable[TensorSpec], family: Family, description: "Description") -> dict[str, Slot]:
    """Leaves out the tensors that the family has no name for."""
    slots, transforms = {}, family.transforms()
    for spec in specs:
        if spec.part == Part.PREDICTION:
            spec = replace(spec, block=description.network.block_count)
        start = "" if spec.block is None else f"blk.{spec.block}."
        own = [
            _slot(spec, start + name, share or transforms.get(name) or transforms.get(stem_of(name)), family)
            for name, share in _names(spec, family, description).items()
        ]
        if own:
            slots[spec.name] = replace(own[0], others=tuple(own[1:])) if own[1:] else own[0]
    return slots


@lru_cache(maxsize=1)
def gguf_slots(model: Model) -> dict[str, Slot]:
    """By TensorSpec.name. Empty for a safetensors source of a family that we do not write."""
    family = family_of(model)
    if not model.header:
        specs = [*model.tensors, *model.checkpoint.others]
        return named_slots(specs, family, model.description) if family else {}
    names = {spec: model.source_name(spec).partition("[")[0] for spec in model.tensors}
    return {s.name: _slot(s, name, model.source_transforms.get(s.name), family) for s, name in names.items()}
