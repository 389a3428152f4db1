"""Decides which tensors of a safetensors variant are quantized, within what vLLM can load."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from cluster.errors import InputError
from jobs.planner.model import Model
from jobs.policy.rules import Choice, TypeRule, matches_nothing
from quantfleet_kernels.formats import ALL_FORMATS, GROUP_SIZES
from workers.architectures.by_name import vllm_module
from workers.architectures.specs import Role, TensorSpec
from workers.containers.safetensors.schemes import SCHEMES, Scheme
from workers.tensors import FLOAT_TYPES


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
        return any(
            rule.pattern.search(each) for each in (name, self.model.source_name(spec), spec.gguf) if each
        )

    def _can_quantize(self, spec: TensorSpec) -> bool:
        is_plain_head = spec.role == Role.HEAD and not self._scheme.activations and not self.model.ties_head
        return (spec.role == Role.MATRIX or is_plain_head) and self.model.source_type(spec) in FLOAT_TYPES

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
            advice = f"Rules for {self.variant} search the checkpoint's names, which --dry-run lists."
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
        if protection := "the output head" if spec.role == Role.HEAD else spec.part:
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
        # A group size that misfits is refused below, once all the widths are known.
        if columns % fmt.block_size == 0 or self._scheme.has_groups:
            return replace(choice, is_scaled=fmt.has_tensor_scale)
        note = f"{fmt.name} needs a multiple of {fmt.block_size} columns, not {columns}"
        return replace(choice, type=kept, fallbacks=(note,))

    def _check_widths(self, quantized: list[str]) -> None:
        widths = {name: self.specs[name].shape[-1] for name in quantized}
        if misfit := next((name for name, width in widths.items() if width % self.group_size), None):
            fitting = [str(size) for size in GROUP_SIZES if math.gcd(*widths.values()) % size == 0]
            way_out = (
                f"Pass --group-size {' or '.join(fitting)}" if fitting else "No group size fits every matrix"
            )
            raise InputError(
                f"{misfit} has {widths[misfit]} columns, which is not a multiple of the group size "
                f"{self.group_size}. {way_out}. A rule that gives it BF16 leaves it unquantized."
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
        if stacked := next(
            (n for n, spec in self.specs.items() if ".experts." in n and len(spec.shape) == 3), None
        ):
            raise InputError(
                f"{stacked} stacks experts in a layout that is not supported. "
                "Save the model with a module for each expert, or as Qwen3.5 stacks them."
            )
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
