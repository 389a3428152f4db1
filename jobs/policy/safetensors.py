"""Decides which scheme each tensor of a safetensors variant has, if any, within what vLLM can load."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from cluster.errors import InputError
from jobs.policy.ladder import Unsuitable
from jobs.policy.rules import Choice, TypeRule, matches_nothing
from jobs.policy.schemes import SCHEMES, Scheme, scheme_for_rule, scheme_of
from quantfleet_kernels.formats import ALL_FORMATS, GROUP_SIZES, TILE
from workers.containers.gguf.names import gguf_slots
from workers.containers.safetensors.container import has_no_shape, is_quantized
from workers.model.by_name import vllm_module
from workers.model.config import language_config
from workers.model.model import Model
from workers.model.specs import Part, Role, TensorSpec, parameters
from workers.tensors import FLOAT_TYPES

_MOST_PROTECTED = 0.45  # Of the matrices. More would leave the variant too near its source's size.


def widest_group(model: Model) -> int:
    """The largest group size that fits every matrix that any does."""
    widths = (spec.shape[-1] for spec in model.tensors if spec.role == Role.MATRIX and spec.is_reached)
    return math.gcd(GROUP_SIZES[-1], *(width for width in widths if width % GROUP_SIZES[0] == 0))


@dataclass(frozen=True)
class SafetensorsPolicy:
    model: Model
    label: str
    scheme: Scheme  # Of what no rule names.
    group_size: int
    rules: Sequence[TypeRule]
    specs: Mapping[str, TensorSpec]  # By the name that each is written under.

    def _matches(self, rule: TypeRule, name: str) -> bool:
        spec = self.specs[name]
        in_gguf = gguf_slots(self.model).get(spec.name)
        return any(
            map(rule.pattern.search, [name, self.model.source_name(spec), in_gguf.name if in_gguf else name])
        )

    def _can_quantize(self, spec: TensorSpec, scheme: Scheme) -> bool:
        is_plain_head = spec.role == Role.HEAD and not scheme.activations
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
        own, scheme = self.scheme, scheme_for_rule(rule.type, self.scheme)
        if rule.type not in FLOAT_TYPES and not (scheme and scheme.container == own.container):
            held = ", ".join(each.name for each in SCHEMES.values() if each.container == own.container)
            raise InputError(
                f"{self.label} cannot hold {rule.type}. Its rules give {held}, or a float type to keep a "
                f"tensor as it is. Put the rule {rule} under the variant that it is meant for."
            )
        matched = [name for name in self.specs if self._matches(rule, name)]
        if not matched:
            advice = f"Rules for {self.label} search the checkpoint's names, which --dry-run --verbose lists."
            raise matches_nothing(f"The rule {rule}", rule.pattern.pattern, self.specs, advice)
        if scheme and not any(self._can_quantize(self.specs[name], scheme) for name in matched):
            raise InputError(
                f"The rule {rule} matches only what {scheme.name} cannot quantize, such as {matched[0]}."
            )

    def _choose(self, name: str, spec: TensorSpec) -> Choice:
        kept, scheme = self.model.source_type(spec), self.scheme
        matching = [rule for rule in self.rules if self._matches(rule, name)]
        protection = self._protection(spec)
        naming = [rule for rule in matching if not (protection and rule in self._broad_rules)]
        scheme = (scheme_for_rule(naming[0].type, scheme) if naming else None) or scheme
        if not self._can_quantize(spec, scheme):
            return Choice(
                kept, f"never quantized: {spec.role if spec.role != Role.VECTOR else 'not a matrix'}"
            )
        if protection and not naming:
            return Choice.protected(kept, protection, matching)
        fmt, columns = ALL_FORMATS[scheme.format_name(self.group_size)], spec.shape[-1]
        choice = Choice.pinned(fmt.name, naming[0]) if naming else Choice(fmt.name, f"{scheme.name}: default")
        if naming and naming[0].type in FLOAT_TYPES:
            notes = () if naming[0].type == kept else (f"kept in the source's {kept}",)
            return replace(choice, type=kept, fallbacks=notes)
        if scheme.name != "W4A16" and has_no_shape(name):
            raise Unsuitable(f"vLLM loads {name} only as W4A16. Add the rule experts=W4A16.")
        # Where another group size would fit, this one is refused below, once all the widths are known.
        if columns % (GROUP_SIZES[0] if scheme.has_groups else fmt.block_size) == 0:
            return replace(choice, is_scaled=fmt.has_tensor_scale, activations=scheme.activations)
        note = f"{fmt.name} needs a multiple of {fmt.block_size} columns, not {columns}"
        return replace(choice, type=kept, fallbacks=(note,))

    def _check_widths(self, choices: Mapping[str, Choice]) -> None:
        grouped = (name for name, choice in choices.items() if (of := scheme_of(choice)) and of.has_groups)
        widths = {name: self.specs[name].shape[-1] for name in grouped}
        if misfit := next((name for name, width in widths.items() if width % self.group_size), None):
            fitting = [str(size) for size in GROUP_SIZES if math.gcd(*widths.values()) % size == 0]
            raise InputError(
                f"{misfit} has {widths[misfit]} columns, which is not a multiple of the group size "
                f"{self.group_size}. Pass --group-size {' or '.join(fitting)}. "
                "A rule that gives it BF16 leaves it unquantized."
            )

    @cached_property
    def fused(self) -> dict[str, list[str]]:
        """The matrices that make up each of vLLM's modules."""
        members = defaultdict(list)
        for name, spec in self.specs.items():
            if spec.role in (Role.MATRIX, Role.HEAD):
                members[vllm_module(name.removesuffix(".weight"))].append(name)
        return members

    def _check_fused(self, choices: Mapping[str, Choice]) -> None:
        for members in self.fused.values():
            by_scheme = {scheme_of(choices[name]): name for name in members}
            if len(by_scheme) > 1:
                first, second, *_ = by_scheme.values()
                why = (why for n in (first, second) for why in (choices[n].rule, *choices[n].fallbacks))
                raise InputError(
                    f"vLLM fuses {first} with {second}, so both must have one scheme or neither be "
                    f"quantized ({'; '.join(why)}). Write a rule that covers all of them."
                )

    def _without_tiles(self, choices: Mapping[str, Choice]) -> dict[str, Choice]:
        """What FP8_BLOCK does not fit gets a scale for each row. Only a module's last tile may be short."""
        changed, by_row = dict[str, Choice](), SCHEMES["FP8_DYNAMIC"]
        tiled = [members for members in self.fused.values() if choices[members[0]].type == "FP8_BLOCK"]
        for members in tiled:
            sides = [(self.specs[name].shape[-1], "columns") for name in members]
            sides += [(self.specs[name].shape[0], "rows") for name in members[:-1]]
            misfits = (f"{TILE} {side}, not {size}" for size, side in sides if size % TILE)
            if misfit := next(misfits, None):
                note = f"FP8_BLOCK needs a multiple of {misfit}"
                for name in members:
                    changed[name] = replace(
                        choices[name], type=by_row.weights, activations=by_row.activations, fallbacks=(note,)
                    )
        wanted = parameters(self.specs[name] for members in tiled for name in members)
        if 2 * parameters(map(self.specs.__getitem__, changed)) > wanted:
            name, choice = next(iter(changed.items()))
            raise Unsuitable(
                f"{choice.fallbacks[0]}, so it does not fit {name}, nor most of the weights that are to have "
                "it. Use FP8_DYNAMIC."
            )
        return changed

    def choose_all(self) -> dict[str, Choice]:
        for rule in self.rules:
            self._check(rule)
        choices = {name: self._choose(name, spec) for name, spec in self.specs.items()}
        if not any(map(is_quantized, choices.values())):
            raise InputError(
                f"{self.label} finds no matrix to quantize in {self.model.source.id}. Check the rules."
            )
        self._check_widths(choices)
        self._check_fused(choices)
        return choices | self._without_tiles(choices)
