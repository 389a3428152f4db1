"""A GGUF with a target size: what each tensor may become, and the room that there is for them."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

from cluster.errors import InputError
from cluster.sizes import format_size
from jobs.planner.solvers import VariantPlanner
from jobs.planner.variants import PlannedVariant, Target
from jobs.policy.candidates import near_the_budget, types_for
from jobs.policy.gguf import GgufPolicy
from jobs.policy.ladder import RUNGS, distinct_rungs, suitable_rungs
from jobs.policy.methods import EFFORTS, GPTQ, IMATRIX
from jobs.policy.mixes import MIXES
from jobs.policy.rules import Choice, TypeRule
from jobs.recipes.recipe import Variant
from quantfleet_kernels.formats import FORMATS
from workers.containers.base import TensorMap
from workers.containers.gguf.container import padded_size

TYPE_FILE = "tensor-types.txt"
_PART_HEADER_BYTES = 256  # What one more part of a split file adds, at most.


class _FixedMixes:
    """What a measured mix is set beside. Sizes are of the tensors alone."""

    def __init__(self, tensor_map: TensorMap, rules: tuple[TypeRule, ...]) -> None:
        self._tensor_map, self._rules = tensor_map, rules
        GgufPolicy(tensor_map.model, tensor_map, RUNGS[0], rules, False, True).check_rules()
        self.rungs = {name: self.choices(name) for name in RUNGS}
        self.sizes = {name: self.total(choices) for name, choices in self.rungs.items()}

    def choices(self, mix: str) -> dict[str, Choice]:
        return GgufPolicy(
            self._tensor_map.model, self._tensor_map, mix, self._rules, False, True
        ).choose_all()

    def size(self, name: str, kind: str) -> int:
        return padded_size((name, kind, self._tensor_map.shape(name)))

    def total(self, choices: Mapping[str, Choice]) -> int:
        return sum(self.size(name, choice.type) for name, choice in choices.items())


_fixed_mixes = lru_cache(maxsize=1)(_FixedMixes)  # A ladder's variants all ask for the same.


def suits_the_model(planner: VariantPlanner) -> bool:
    """Whether a ladder keeps this rung."""
    sizes = _fixed_mixes(planner.tensor_map, tuple(planner.variant.rules)).sizes
    return planner.variant.sized_like in suitable_rungs(sizes, planner.tensor_map.parameters)


def _lay_out(planner: VariantPlanner, choices: Mapping[str, Choice], tag: str) -> PlannedVariant:
    return planner.with_types(choices, MIXES[tag].file_type, tag)


def with_measured_types(
    planner: VariantPlanner, estimate: PlannedVariant, types: Mapping[str, str]
) -> PlannedVariant:
    assert estimate.target is not None
    choices = {tensor.slot.name: tensor.choice for tensor in estimate.tensors.values()}
    for name, kind in types.items():
        choices |= dict.fromkeys(estimate.target.members(name), Choice(kind, "measured"))
    if estimate.settings.scheme:
        laid_out = planner.with_types(choices)
        return replace(estimate, tensors=laid_out.tensors, layout=laid_out.layout)
    # llama-quantize splits this on white space, takes no comments, and searches names for each pattern.
    lines = [
        "^" + name.replace(".", r"\.") + f"$={choice.type.lower()}\n"
        for name, choice in choices.items()
        if choice.type != "F32" or choice.pinned_by
    ]
    laid_out = _lay_out(planner, choices, estimate.target.tag)
    layout = replace(laid_out.layout, side_files={TYPE_FILE: "".join(lines).encode()})
    return replace(estimate, tensors=laid_out.tensors, layout=layout)


def check_method(variant: Variant) -> None:
    if variant.imatrix or variant.pure or variant.solver not in (*EFFORTS, GPTQ, IMATRIX):
        raise InputError(
            f"{variant.label} measures each tensor on calibration text, at an effort or by gptq or imatrix. "
            "Remove --imatrix, --pure, or the other method."
        )


def header_bytes(planned: PlannedVariant) -> int:
    return sum(len(file.header) for file in planned.files)


def wanted_size(planner: VariantPlanner, least: PlannedVariant, headers: int) -> int:
    """Of the files together. Bits per weight do not count their headers."""
    variant = planner.variant
    size = variant.target_size or headers + int((variant.target_bpw or 0) * planner.tensor_map.parameters / 8)
    if size < least.size:
        raise InputError(
            f"{planner.model.source.id} cannot fit {size:,} bytes. The smallest possible size is "
            f"{least.size:,} bytes ({format_size(least.size)}, {least.bits_per_weight + 0.005:.2f} bits "
            "per weight). Raise the target."
        )
    return size


def reserve_for_parts(planner: VariantPlanner, size: int) -> int:
    split_size = planner.inputs.request.recipe.split_size
    return 0 if size <= split_size else 2 * (size // split_size + 1) * _PART_HEADER_BYTES


def plan_target(planner: VariantPlanner) -> PlannedVariant:
    """Until the costs are measured, the mix that it is named after stands in, or the largest that fits."""
    model, variant, tensor_map = planner.model, planner.variant, planner.tensor_map
    check_method(variant)
    mixes = _fixed_mixes(tensor_map, tuple(variant.rules))
    named = mixes.choices(variant.sized_like) if variant.sized_like else None
    narrowest = mixes.rungs[RUNGS[-1]]
    other_tables = model.network.tables[1:] if model.can_run else ()  # No gradient is kept for them.
    types = {
        name: types_for(stack[0].shape[-1])
        for name, stack in tensor_map.stacks.items()
        if stack[0].is_reached and not narrowest[name].is_fixed and stack[0].spec.module not in other_tables
    }
    smallest = narrowest | {name: Choice(own[0], "") for name, own in types.items()}
    least = _lay_out(planner, smallest, RUNGS[-1])
    size = planner.with_types(named).size if named else wanted_size(planner, least, header_bytes(least))
    room = size - reserve_for_parts(planner, size) - least.size + mixes.total(smallest)  # For the tensors.

    fitting = [name for name in RUNGS if mixes.sizes[name] <= room]
    fixed = named or (mixes.rungs[max(fitting, key=mixes.sizes.__getitem__)] if fitting else None)
    choices = fixed or smallest
    kept = mixes.total({name: choice for name, choice in choices.items() if name not in types})
    budget = max(room - kept, sum(mixes.size(name, own[0]) for name, own in types.items()))
    near = near_the_budget(types, {name: math.prod(tensor_map.shape(name)) for name in types}, budget)
    options, measured, floor = {}, {}, {}
    for name, own in types.items():
        sizes = {kind: mixes.size(name, kind) for kind in own}
        no_larger = (kind for kind in reversed(own) if sizes[kind] <= mixes.size(name, choices[name].type))
        floor[name] = sizes[like_fixed := next(no_larger, own[0])]
        tried = [kind for kind in own if kind in near[name] or kind == like_fixed]
        options[name] = {kind: sizes[kind] for kind in own[own.index(tried[0]) :]}
        measured[name] = [kind for kind in tried if not FORMATS[kind].is_float]
    tag = variant.sized_like or min(distinct_rungs(mixes.sizes), key=lambda mix: abs(mixes.sizes[mix] - room))
    has_floor = fixed and sum(floor.values()) <= budget
    target = Target(size, budget, options, floor if has_floor else {}, measured, tag)
    pending = {name: Choice(choices[name].type, "an estimate, until it is measured") for name in types}
    # Every size folds as the narrowest does, so that they share their encodings.
    return replace(_lay_out(planner, choices | pending, tag), folds=least.folds, target=target)
