"""A variant with a target size: what each tensor may become, and the room that there is for them."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from cluster.errors import InputError
from cluster.sizes import format_size
from jobs.planner.solvers import VariantPlanner
from jobs.planner.variants import PlannedVariant, Target
from jobs.policy.gguf import GgufPolicy
from jobs.policy.methods import EFFORTS, GPTQ, IMATRIX
from jobs.policy.mixes import MIXES
from jobs.policy.rules import Choice
from workers.containers.gguf.container import padded_size

TYPE_FILE = "tensor-types.txt"
# They do not depend on the target, so that all targets share their encodings. Types that another beats at
# the same size or less are left out.
_LADDERS = {
    256: ("Q2_K", "Q3_K", "IQ4_XS", "Q4_K", "Q5_K", "Q6_K", "Q8_0", "F16"),
    32: ("IQ4_NL", "Q5_0", "Q5_1", "Q8_0", "F16"),
    1: ("F16",),
}
_FIXED_MIXES = ("Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q4_K_M", "Q4_K_S", "IQ4_XS", "Q3_K_M", "Q3_K_S", "Q2_K")
_PART_HEADER_BYTES = 256  # What one more part of a split file adds, at most.


def ladder(columns: int) -> tuple[str, ...]:
    return next(types for multiple, types in _LADDERS.items() if columns % multiple == 0)


def _lay_out(planner: VariantPlanner, choices: Mapping[str, Choice]) -> PlannedVariant:
    """The header names the mix whose main type holds the most weights."""
    weights: Counter[str] = Counter()
    for name, stack in planner.tensor_map.stacks.items():
        weights[choices[name].type] += math.prod(planner.tensor_map.shape(name)) if stack[0].shape[1:] else 0
    main = weights.most_common(1)[0][0]
    file_type = next(mix.file_type for mix in reversed(MIXES.values()) if mix.default == main)
    return planner.with_types(choices, file_type)


def with_measured_types(
    planner: VariantPlanner, estimate: PlannedVariant, types: Mapping[str, str]
) -> PlannedVariant:
    choices = {tensor.slot.name: tensor.choice for tensor in estimate.tensors.values()}
    choices |= {name: Choice(kind, "measured") for name, kind in types.items()}
    # llama-quantize splits this on white space, takes no comments, and searches names for each pattern.
    lines = [
        "^" + name.replace(".", r"\.") + f"$={choice.type.lower()}\n"
        for name, choice in choices.items()
        if choice.type != "F32" or choice.pinned_by
    ]
    laid_out = _lay_out(planner, choices)
    layout = replace(laid_out.layout, side_files={TYPE_FILE: "".join(lines).encode()})
    return replace(estimate, tensors=laid_out.tensors, layout=layout)


def plan_target(planner: VariantPlanner) -> PlannedVariant:
    """Until the costs are measured, the largest fixed mix that fits stands in."""
    model, variant, tensor_map = planner.model, planner.variant, planner.tensor_map
    if variant.imatrix or variant.pure or variant.solver not in (*EFFORTS, GPTQ, IMATRIX):
        raise InputError(
            f"{variant.label} measures each tensor on calibration text, at an effort or by gptq or imatrix. "
            "Remove --imatrix, --pure, or the other method."
        )
    rules = variant.rules
    GgufPolicy(model, tensor_map, _FIXED_MIXES[0], rules, False, True).check_rules()

    def size_of(name: str, kind: str) -> int:
        return padded_size((name, kind, tensor_map.shape(name)))

    def mixed(mix: str) -> dict[str, Choice]:
        return GgufPolicy(model, tensor_map, mix, rules, False, True).choose_all()

    narrowest = mixed(_FIXED_MIXES[-1])
    other_tables = model.network.tables[1:] if model.can_run else ()  # No gradient is kept for them.
    options = {
        name: {kind: size_of(name, kind) for kind in ladder(stack[0].shape[-1])}
        for name, stack in tensor_map.stacks.items()
        if stack[0].is_reached and not narrowest[name].is_fixed and stack[0].spec.module not in other_tables
    }
    smallest = narrowest | {name: Choice(next(iter(types)), "") for name, types in options.items()}
    least = _lay_out(planner, smallest)
    headers = sum(len(file.header) for file in least.files)
    size = variant.target_size or headers + int((variant.target_bpw or 0) * tensor_map.parameters / 8)
    if size < least.size:
        raise InputError(
            f"{model.source.id} cannot fit {size:,} bytes. The smallest possible size is "
            f"{least.size:,} bytes ({format_size(least.size)}, {least.bits_per_weight + 0.005:.2f} bits "
            "per weight). Raise the target."
        )
    split_size = planner.inputs.request.recipe.split_size
    reserve = 0 if size <= split_size else 2 * (size // split_size + 1) * _PART_HEADER_BYTES

    def room(choices: Mapping[str, Choice]) -> int:
        grown = sum(
            size_of(name, choice.type) - size_of(name, smallest[name].type)
            for name, choice in choices.items()
        )
        return size - reserve - least.size - grown

    fitting = next((choices for choices in map(mixed, _FIXED_MIXES) if room(choices) >= 0), None)
    choices = fitting or smallest
    sizes = {name: size_of(name, choices[name].type) for name in options}
    target = Target(size, sum(sizes.values()) + max(room(choices), 0), options, sizes if fitting else {})
    pending = {name: Choice(choices[name].type, "an estimate, until it is measured") for name in options}
    return replace(_lay_out(planner, choices | pending), target=target)
