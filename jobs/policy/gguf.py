"""Gives every tensor of a GGUF a type: what runtimes demand, then the user's rules, then the mix."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from cluster.errors import InputError
from jobs.policy.mixes import MIXES, ROW_FALLBACKS, Place
from jobs.policy.places import places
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
    def _places(self) -> dict[str, Place]:
        return places(self.tensor_map, self.is_calibrated)

    def choose_all(self) -> dict[str, Choice]:
        return {name: self._choose(stack[0]) for name, stack in self.tensor_map.stacks.items()}

    def _is_like_head(self, slot: Slot) -> bool:
        """Where the head is tied, llama-quantize treats every table of embeddings as it."""
        return self.model.head is not None and slot.spec.role == self.model.head.role

    def _choose(self, slot: Slot) -> Choice:
        if _is_always_f32(slot):
            return Choice("F32", "always F32", is_fixed=True)
        spec, choice = slot.spec, self._wanted(slot)
        wanted, columns, is_head = choice.type, slot.shape[-1], self._is_like_head(slot)
        if columns % FORMATS[wanted].block_size:
            # llama-quantize keeps a head that misfits at eight bits, whatever the mix.
            chosen = "Q8_0" if is_head and not self.is_pure else ROW_FALLBACKS.get(wanted, "F16")
            chosen = "F16" if columns % FORMATS[chosen].block_size else chosen
            note = f"{wanted} needs a multiple of {FORMATS[wanted].block_size} columns, not {columns}"
            choice = replace(choice, type=chosen, fallbacks=(note,))
        is_no_narrower = FORMATS[choice.type].bits >= FORMATS["MXFP4"].bits and not choice.pinned_by
        if self.model.is_mxfp4_expert(spec) and (is_no_narrower or choice.type == "MXFP4"):
            return replace(
                choice, type="MXFP4", rule="as published", fallbacks=(), is_fixed=True, is_as_published=True
            )
        if not FORMATS[choice.type].has_tensor_scale:
            return choice
        if spec == self.model.head and spec.role == Role.EMBEDDING:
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
            return mix.head if self._is_like_head(slot) else mix.embedding or mix.default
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
        if stem == "per_layer_model_proj" and not FORMATS[mix.default].is_float:
            return Choice(model.source_type(spec), "llama-quantize leaves it alone", is_fixed=True)
        if self.is_pure:
            return Choice(mix.default, f"{name}: pure")
        if self._is_like_head(slot):
            return Choice(mix.head, f"{name}: output head")
        if spec.role == Role.EMBEDDING and mix.embedding:
            return Choice(mix.embedding, f"{name}: embeddings")
        for widen in mix.widen if spec.block is not None else ():
            if stem in widen.stems and widen.where.holds(self._places[slot.name]):
                change = "wider" if FORMATS[widen.type].bits >= FORMATS[mix.default].bits else "narrower"
                return Choice(widen.type, f"{name}: {change} {widen.where.description}")
        return Choice(mix.default, f"{name}: default")
