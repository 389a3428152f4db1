"""Safetensors with a target size: the schemes that each of vLLM's modules may have, and the room for them."""

from dataclasses import replace

from jobs.planner.solvers import VariantPlanner
from jobs.planner.target import check_method, header_bytes, reserve_for_parts, wanted_size
from jobs.planner.variants import PlannedVariant, Target
from jobs.policy.rules import Choice
from quantfleet_kernels.formats import GROUP_SIZES
from workers.containers.safetensors.container import Safetensors, has_no_shape
from workers.tensors import stored_bytes

_LONGER_OFFSETS = 4  # Bytes that wider types can add to an entry's line in the header.


def _four_bit_types(group_size: int) -> list[str]:
    """From the narrowest up. With INT8 in groups, they all run on one kernel, on every GPU that any does."""
    finer = (size for size in reversed(GROUP_SIZES) if size <= group_size)
    return [f"INT4_G{group_size}", *(f"INT4_ASYM_G{size}" for size in finer)]


def plan_vllm_target(planner: VariantPlanner) -> PlannedVariant:
    """Until the costs are measured, the widest type that all can have stands in."""
    model, variant, stacks = planner.model, planner.variant, planner.tensor_map.stacks
    check_method(variant)
    policy, container = planner.scheme_policy(), variant.written_as
    assert isinstance(container, Safetensors)
    narrowest, measured = policy.choose_all(), _four_bit_types(variant.group_columns)
    modules = {
        module: members
        for module, members in policy.fused.items()
        if all(narrowest[name].type == measured[0] and not narrowest[name].is_fixed for name in members)
    }

    def sizes(members: list[str]) -> dict[str, int]:
        slots = [stacks[name][0] for name in members]
        kinds = [*measured, f"INT8_G{variant.group_columns}", model.source_type(slots[0].spec)]
        if has_no_shape(members[0]):  # vLLM loads gpt-oss's experts in no other form.
            del kinds[1:]
        return {
            kind: sum(
                stored_bytes(stored, shape)
                for slot in slots
                for stored, shape, _ in container.entries(slot, Choice(kind, ""), model.dtype).values()
            )
            for kind in kinds
        }

    def all_in(kind: str) -> PlannedVariant:
        pending = Choice(kind, "an estimate, until it is measured")
        return planner.with_types(narrowest | {name: pending for each in modules.values() for name in each})

    options = {module: sizes(members) for module, members in modules.items()}

    def total(kind: str) -> float:
        return sum(own.get(kind, float("inf")) for own in options.values())

    least, most_entries = all_in(measured[0]), all_in(measured[-1])
    headers = header_bytes(most_entries) + _LONGER_OFFSETS * len(most_entries.layout.contents)
    size = wanted_size(planner, least, headers)
    spare = size - reserve_for_parts(planner, size) - headers - (least.size - header_bytes(least))
    # However much room there is, some module stays quantized.
    fewest, most = (sum(pick(own.values()) for own in options.values()) for pick in (min, max))
    budget = max(fewest, min(fewest + spare, most - 1))
    folded_for = {name: measured[1] for members in modules.values() for name in members}
    encoded = {module: [kind for kind in measured if kind in own] for module, own in options.items()}
    target = Target(size, budget, options, {}, encoded, modules=modules, folded_for=folded_for)
    fitting = [kind for kind in next(iter(options.values()), measured) if total(kind) <= budget]
    return replace(all_in(fitting[-1]), folds=least.folds, target=target)
