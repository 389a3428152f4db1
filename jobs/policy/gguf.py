"""Gives every tensor of a GGUF a type: what runtimes demand, then the user's rules, then the mix."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from cluster.errors import InputError
from jobs.policy.mixes import MIXES, ROW_FALLBACKS, Place
from jobs.policy.rules import Choice, TypeRule, matches_nothing
from quantfleet_kernels.formats import FORMATS
from workers.containers.base import Slot, TensorMap
from workers.containers.gguf.names import stem_of
from workers.model.model import Model
from workers.model.specs import Role

_ALWAYS_F32 = (Role.VECTOR, Role.POSITIONS)


def _is_always_f32(slot: Slot) -> bool:
    return slot.spec.role in _ALWAYS_F32 or len(slot.shape) == 1


@dataclass(frozen=True)
class GgufPolicy:
    model: Model
    tensor_map: TensorMap
    mix_name: str
    rules: Sequence[TypeRule]
    is_pure: bool
    is_calibrated: bool

    def check_rules(self) -> None:
        slots = [stack[0] for stack in self.tensor_map.stacks.values()]
        for rule in self.rules:
            matched = [slot for slot in slots if rule.pattern.search(slot.name)]
            if not matched:
                names = [name for slot in slots for name in (stem_of(slot.name), slot.name)]
                advice = "Rules search GGUF names, which --dry-run --verbose lists."
                raise matches_nothing(f"The rule {rule}", rule.pattern.pattern, names, advice)
            if rule.type not in FORMATS:
                raise InputError(
                    f"GGUF has no type {rule.type}. Put the rule {rule} under a safetensors variant."
                )
            if rule.type != "F32" and all(map(_is_always_f32, matched)):
                raise InputError(
                    f"The rule {rule} matches only tensors that llama.cpp needs in F32, such as "
                    f"{matched[0].name}. Remove it."
                )

    @cached_property
    def _blocks(self) -> int:
        return 1 + max(slot.spec.block or 0 for slot in self.tensor_map.slots.values())

    def choose_all(self) -> dict[str, Choice]:
        return {name: self._choose(stack[0]) for name, stack in self.tensor_map.stacks.items()}

    def _choose(self, slot: Slot) -> Choice:
        if _is_always_f32(slot):
            return Choice("F32", "always F32", is_fixed=True)
        spec, choice = slot.spec, self._wanted(slot)
        wanted, columns, is_head = choice.type, spec.shape[-1], spec == self.model.head
        if columns % FORMATS[wanted].block_size:
            # llama-quantize keeps a head that misfits at eight bits, whatever the mix.
            chosen = "Q8_0" if is_head and not self.is_pure else ROW_FALLBACKS.get(wanted, "F16")
            chosen = "F16" if columns % FORMATS[chosen].block_size else chosen
            note = f"{wanted} needs a multiple of {FORMATS[wanted].block_size} columns, not {columns}"
            choice = replace(choice, type=chosen, fallbacks=(note,))
        if not FORMATS[choice.type].has_tensor_scale:
            return choice
        if is_head and spec.role == Role.EMBEDDING:
            raise InputError(
                f"{slot.name} is also the output head, and llama.cpp aborts when that is {choice.type} "
                f"(chosen by {choice.rule}). Put a rule such as token_embd=Q8_0 first."
            )
        if slot.no_scale_because:
            return replace(choice, fallbacks=(f"no tensor scale, because {slot.no_scale_because}",))
        return replace(choice, is_scaled=True)

    def _protected(self, slot: Slot, matching: list[TypeRule]) -> str | None:
        mix, spec = MIXES[self.mix_name], slot.spec
        if spec.role == Role.ROUTER:
            return "F32"
        is_caught = bool(matching) and matching[0].type == "NVFP4"
        if (mix.protects_ends or is_caught) and spec.role != Role.MATRIX:
            return mix.head if spec == self.model.head else mix.embedding or mix.default
        return None

    def _wanted(self, slot: Slot) -> Choice:
        spec, stem = slot.spec, stem_of(slot.name)
        mix, name, model = MIXES[self.mix_name], self.mix_name, self.model
        matching = [rule for rule in self.rules if rule.pattern.search(slot.name)]
        if protected := self._protected(slot, matching):
            naming = [rule for rule in matching if stem in rule.pattern.pattern.lower()]
            if not naming:
                return Choice.protected(protected, "router" if spec.role == Role.ROUTER else name, matching)
            matching = naming
        if matching:
            return Choice.pinned(matching[0].type, matching[0])
        if self.is_pure:
            return Choice(mix.default, f"{name}: pure")
        if spec == model.head:
            return Choice(mix.head, f"{name}: output head")
        if spec.role == Role.EMBEDDING and mix.embedding:
            return Choice(mix.embedding, f"{name}: embeddings")
        if spec.block is not None:
            place = Place(spec.block, self._blocks, model.queries_per_key, self.is_calibrated, model.experts)
            for widen in mix.widen:
                if stem in widen.stems and widen.where.holds(place):
                    return Choice(widen.type, f"{name}: wider {widen.where.description}")
        return Choice(mix.default, f"{name}: default")
