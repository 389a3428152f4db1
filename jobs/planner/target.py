"""A variant with a target size: what each tensor may become, and the room that there is for them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from cluster.errors import InputError
from cluster.sizes import format_size
from jobs.planner.gguf_files import lay_out_gguf, padded_size, stacked_shape
from jobs.planner.methods import Methods
from jobs.planner.request import Request
from jobs.planner.variants import PlannedVariant, Target
from jobs.policy.assign import Policy
from jobs.policy.mixes import MIXES
from jobs.policy.rules import Choice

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


def _lay_out(request: Request, methods: Methods, choices: Mapping[str, Choice]) -> PlannedVariant:
    """The header names the mix whose main type holds the most weights."""
    weights: Counter[str] = Counter()
    for spec in methods.model.tensors:
        weights[choices[spec.gguf].type] += spec.shape[0] * spec.shape[-1] if spec.shape[1:] else 0
    main = weights.most_common(1)[0][0]
    file_type = next(mix.file_type for mix in reversed(MIXES.values()) if mix.default == main)
    return lay_out_gguf(request, methods, choices, file_type)


def with_types(
    request: Request, methods: Methods, estimate: PlannedVariant, types: Mapping[str, str]
) -> PlannedVariant:
    choices = {tensor.spec.gguf: tensor.choice for tensor in estimate.tensors}
    choices |= {name: Choice(kind, "measured") for name, kind in types.items()}
    # llama-quantize splits this on white space, takes no comments, and searches names for each pattern.
    lines = [
        "^" + name.replace(".", r"\.") + f"$={choice.type.lower()}\n"
        for name, choice in choices.items()
        if choice.type != "F32" or choice.pinned_by
    ]
    laid_out = _lay_out(request, methods, choices)
    return replace(
        estimate,
        tensors=laid_out.tensors,
        files=laid_out.files,
        bits_per_weight=laid_out.bits_per_weight,
        side_files={TYPE_FILE: "".join(lines).encode()},
    )


def plan_target(request: Request, methods: Methods) -> PlannedVariant:
    """Until the costs are measured, the largest fixed mix that fits stands in."""
    model, variant = methods.model, methods.variant
    if variant.imatrix or variant.pure or variant.method not in ("gptq", "imatrix"):
        raise InputError(
            f"{variant.label} measures each tensor on calibration text, by the method gptq or imatrix. "
            "Remove --imatrix, --pure, or the other method."
        )
    rules = variant.rules
    Policy(model, _FIXED_MIXES[0], rules, False, True).check_rules()

    def size_of(name: str, kind: str) -> int:
        return padded_size((name, kind, stacked_shape(model.stacks[name])))

    def mixed(mix: str) -> dict[str, Choice]:
        policy = Policy(model, mix, rules, False, True)
        return {name: policy.choose(stack[0]) for name, stack in model.stacks.items()}

    narrowest = mixed(_FIXED_MIXES[-1])
    options = {
        name: {kind: size_of(name, kind) for kind in ladder(stack[0].shape[-1])}
        for name, stack in model.stacks.items()
        if stack[0].is_reached and not narrowest[name].is_fixed
    }
    smallest = narrowest | {name: Choice(next(iter(types)), "") for name, types in options.items()}
    least = _lay_out(request, methods, smallest)
    headers = sum(len(file.header) for file in least.files)
    size = variant.target_size or headers + int((variant.target_bpw or 0) * model.parameters / 8)
    if size < least.size:
        raise InputError(
            f"{model.source.id} cannot fit {size:,} bytes. The smallest possible size is "
            f"{least.size:,} bytes ({format_size(least.size)}, {least.bits_per_weight + 0.005:.2f} bits "
            "per weight). Raise the target."
        )
    split_size = request.recipe.split_size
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
    return replace(_lay_out(request, methods, choices | pending), target=target)
