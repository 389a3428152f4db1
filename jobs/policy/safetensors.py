"""Decides which tensors of a safetensors variant are quantized, within what vLLM can load."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from cluster.errors import InputError
from jobs.policy.rules import Choice, TypeRule, matches_nothing
from jobs.policy.schemes import SCHEMES, Scheme
from quantfleet_kernels.formats import ALL_FORMATS, GROUP_SIZES
from workers.containers.gguf.names import gguf_slots
from workers.model.by_name import vllm_module
from workers.model.config import language_config
from workers.model.model import Model
from workers.model.specs import Part, Role, TensorSpec, parameters
from workers.tensors import FLOAT_TYPES

_MOST_PROTECTED = 0.45  # Of the matrices. More would leave the variant too near its source's size.


@dataclass(frozen=True)
class SafetensorsPolicy:
    model: Model
    variant: str
    group_size: int
    rules: Sequence[TypeRule]
    specs: Mapping[str, TensorSpec]  # By the name that each is written under.

    @property
    def _scheme(self) -> Scheme:
        return SCHEMES[self.variant]

    @property
    def _format(self) -> str:
        return self._scheme.format_name(self.group_size)

    def _matches(self, rule: TypeRule, name: str) -> bool:
        spec = self.specs[name]
        in_gguf = gguf_slots(self.model).get(spec.name)
        return any(
            map(rule.pattern.search, [name, self.model.source_name(spec), in_gguf.name if in_gguf else name])
        )

    def _can_quantize(self, spec: TensorSpec) -> bool:
        is_plain_head = spec.role == Role.HEAD and not self._scheme.activations
        is_plain_head = is_plain_head and not language_config(self.model.config).get("tie_word_embeddings")
        return (spec.role == Role.MATRIX or is_plain_head) and self.model.source_type(spec) in FLOAT_TYPES

    @cached_property
    def _is_mostly_linear_attention(self) -> bool:
        linear = parameters(spec for spec in self.specs.values() if spec.part == Part.LINEAR_ATTENTION)
        plain = (spec for spec in self.specs.values() if spec.role == Role.MATRIX and not spec.part)
        return linear > _MOST_PROTECTED * (linear + parameters(plain))

    def _protection(self, spec: TensorSpec) -> str | None:
        if spec.part == Part.LINEAR_ATTENTION and self._is_mostly_linear_attention:
            return None
        return "the output head" if spec.role == Role.HEAD else spec.part

    @cached_property
    def _broad_rules(self) -> list[TypeRule]:
        """Those that would quantize plain matrices too, and so were not written for what is protected."""
        plain = [name for name, spec in self.specs.items() if spec.role == Role.MATRIX and not spec.part]
        quantizing = (rule for rule in self.rules if rule.type not in FLOAT_TYPES)
        return [rule for rule in quantizing if any(self._matches(rule, name) for name in plain)]

    def _check(self, rule: TypeRule) -> None:
        own_type = self._scheme.weights.removesuffix("_ASYM")
        if rule.type not in (*FLOAT_TYPES, own_type):
            raise InputError(
                f"{self.variant} cannot hold {rule.type}. Its rules give {own_type}, or a float type to "
                f"keep a tensor as it is. Put the rule {rule} under the variant that it is meant for."
            )
        matched = [name for name in self.specs if self._matches(rule, name)]
        if not matched:
            advice = (
                f"Rules for {self.variant} search the checkpoint's names, which --dry-run --verbose lists."
            )
            raise matches_nothing(f"The rule {rule}", rule.pattern.pattern, self.specs, advice)
        if rule.type == own_type and not any(self._can_quantize(self.specs[name]) for name in matched):
            raise InputError(
                f"The rule {rule} matches only what {self.variant} cannot quantize, such as {matched[0]}."
            )

    def _choose(self, name: str, spec: TensorSpec) -> Choice:
        kept = self.model.source_type(spec)
        if not self._can_quantize(spec):
            return Choice(
                kept, f"never quantized: {spec.role if spec.role != Role.VECTOR else 'not a matrix'}"
            )
        matching = [rule for rule in self.rules if self._matches(rule, name)]
        if protection := self._protection(spec):
            naming = [rule for rule in matching if rule not in self._broad_rules]
            if not naming:
                return Choice.protected(kept, protection, matching)
            matching = naming
        fmt, columns = ALL_FORMATS[self._format], spec.shape[-1]
        choice = (
            Choice.pinned(fmt.name, matching[0]) if matching else Choice(fmt.name, f"{self.variant}: default")
        )
        if matching and matching[0].type in FLOAT_TYPES:
            return replace(
                choice,
                type=kept,
                fallbacks=() if matching[0].type == kept else (f"kept in the source's {kept}",),
            )
        # Where another group size would fit, this one is refused below, once all the widths are known.
        if columns % (GROUP_SIZES[0] if self._scheme.has_groups else fmt.block_size) == 0:
            return replace(choice, is_scaled=fmt.has_tensor_scale, activations=self._scheme.activations)
        note = f"{fmt.name} needs a multiple of {fmt.block_size} columns, not {columns}"
        return replace(choice, type=kept, fallbacks=(note,))

    def _check_widths(self, quantized: list[str]) -> None:
        widths = {name: self.specs[name].shape[-1] for name in quantized}
        if misfit := next((name for name, width in widths.items() if width % self.group_size), None):
            fitting = [str(size) for size in GROUP_SIZES if math.gcd(*widths.values()) % size == 0]
            raise InputError(
                f"{misfit} has {widths[misfit]} columns, which is not a multiple of the group size "
                f"{self.group_size}. Pass --group-size {' or '.join(fitting)}. "
                "A rule that gives it BF16 leaves it unquantized."
            )

    def _check_fused(self, choices: Mapping[str, Choice]) -> None:
        fused: dict[str, dict[bool, str]] = defaultdict(dict)
        for name, choice in choices.items():
            if self.specs[name].role == Role.MATRIX:
                fused[vllm_module(name.removesuffix(".weight"))][choice.type == self._format] = name
        for members in (members for members in fused.values() if len(members) > 1):
            kept = choices[members[False]]
            raise InputError(
                f"vLLM fuses {members[True]} with {members[False]}, so both must be quantized or neither "
                f"({'; '.join([kept.rule, *kept.fallbacks])}). Write a rule that covers all of them."
            )

    def choose_all(self) -> dict[str, Choice]:
        for rule in self.rules:
            self._check(rule)
        choices = {name: self._choose(name, spec) for name, spec in self.specs.items()}
        quantized = [name for name, choice in choices.items() if choice.type == self._format]
        if not quantized:
            raise InputError(
                f"{self.variant} finds no matrix to quantize in {self.model.source.id}. Check the rules."
            )
        if self._scheme.has_groups:
            self._check_widths(quantized)
        self._check_fused(choices)
        return choices
