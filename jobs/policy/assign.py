"""Gives every tensor a type: what runtimes demand, then the user's rules, then the mix."""

from collections.abc import Sequence
from dataclasses import dataclass

from cluster.errors import InputError
from jobs.policy.mixes import MIXES, ROW_FALLBACKS, Place
from jobs.policy.rules import TypeRule, did_you_mean
from quantfleet_kernels.formats import FORMATS
from workers.architectures.base import Architecture, Role, TensorSpec

_ALWAYS_F32 = (Role.VECTOR, Role.POSITIONS)


@dataclass(frozen=True)
class Choice:
    type: str
    rule: str
    fallbacks: tuple[str, ...] = ()
    is_scaled: bool = False  # It has `.scale` and `.input_scale` tensors beside it.


@dataclass(frozen=True)
class Policy:
    architecture: Architecture
    mix_name: str
    rules: Sequence[TypeRule]
    is_pure: bool
    is_calibrated: bool

    def check_rules(self) -> None:
        specs = self.architecture.tensors()
        for rule in self.rules:
            matched = [spec for spec in specs if rule.pattern.search(spec.gguf)]
            if not matched:
                names = [name for spec in specs for name in (spec.stem, spec.gguf)]
                raise InputError(
                    f"The rule {rule} matches no tensor.{did_you_mean(rule.pattern.pattern, names)} "
                    "Rules search GGUF names, which --dry-run lists."
                )
            if rule.type != "F32" and all(spec.role in _ALWAYS_F32 for spec in matched):
                raise InputError(
                    f"The rule {rule} matches only tensors that llama.cpp needs in F32, such as "
                    f"{matched[0].gguf}. Remove it."
                )

    def choose(self, spec: TensorSpec) -> Choice:
        if spec.role in _ALWAYS_F32:
            return Choice("F32", "always F32")
        wanted, rule = self._wanted(spec)
        is_head = spec.name == self.architecture.head.name
        chosen, fallbacks, columns = wanted, [], spec.shape[-1]
        if columns % FORMATS[wanted].block_size:
            # llama-quantize keeps a head that misfits at eight bits, whatever the mix.
            chosen = "Q8_0" if is_head and not self.is_pure else ROW_FALLBACKS.get(wanted, "F16")
            chosen = "F16" if columns % FORMATS[chosen].block_size else chosen
            fallbacks.append(
                f"{wanted} needs a multiple of {FORMATS[wanted].block_size} columns, not {columns}"
            )
        if not FORMATS[chosen].has_tensor_scale:
            return Choice(chosen, rule, tuple(fallbacks))
        if is_head and spec.role == Role.EMBEDDING:
            raise InputError(
                f"{spec.gguf} is also the output head, and llama.cpp aborts when that is {chosen} "
                f"(chosen by {rule}). Put a rule such as token_embd=Q8_0 first."
            )
        if spec.role == Role.EMBEDDING or spec.stem in self.architecture.unscaled_stems:
            return Choice(
                chosen, rule, ("no tensor scale, because llama.cpp would ignore or misapply it here",)
            )
        return Choice(chosen, rule, is_scaled=True)

    def _wanted(self, spec: TensorSpec) -> tuple[str, str]:
        mix, name = MIXES[self.mix_name], self.mix_name
        is_head = spec.name == self.architecture.head.name
        matching = [rule for rule in self.rules if rule.pattern.search(spec.gguf)]
        if mix.protects_ends and spec.role != Role.MATRIX:
            naming = [rule for rule in matching if spec.stem in rule.pattern.pattern.lower()]
            if not naming:
                passed_over = f" from {matching[0]}, which does not name it" if matching else ""
                return (
                    mix.head if is_head else mix.embedding or mix.default,
                    f"{name}: protected{passed_over}",
                )
            matching = naming
        if matching:
            return matching[0].type, f"rule {matching[0]}"
        if self.is_pure:
            return mix.default, f"{name}: pure"
        if is_head:
            return mix.head, f"{name}: output head"
        if spec.role == Role.EMBEDDING and mix.embedding:
            return mix.embedding, f"{name}: embeddings"
        if spec.block is not None:
            model = self.architecture
            place = Place(spec.block, model.block_count, model.queries_per_key, self.is_calibrated)
            for widen in mix.widen:
                if spec.stem in widen.stems and widen.where.holds(place):
                    return widen.type, f"{name}: wider {widen.where.description}"
        return mix.default, f"{name}: default"
