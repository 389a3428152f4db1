"""Decides how each tensor's codes are chosen, and where AWQ's scales go."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from cluster.errors import InputError
from jobs.planner.request import Inputs
from jobs.planner.variants import PlannedTensor, PlannedVariant
from jobs.policy.methods import EFFORTS, IMATRIX, RTN
from jobs.policy.rules import Choice
from jobs.policy.safetensors import SafetensorsPolicy
from jobs.recipes.recipe import Variant
from quantfleet_kernels.formats import ALL_FORMATS, ROW_RUN
from workers.containers.base import Naming, Slot, TensorMap
from workers.containers.gguf.imatrix import Imatrix, parse_imatrix
from workers.containers.gguf.names import gguf_slots
from workers.model.config import language_config
from workers.model.model import Model
from workers.model.specs import Role


@dataclass(frozen=True)
class VariantPlanner:
    """One variant, with all decided but its types."""

    inputs: Inputs
    model: Model
    variant: Variant
    tensor_map: TensorMap
    given: Imatrix | None

    @classmethod
    def of(cls, inputs: Inputs, model: Model, variant: Variant, tensor_map: TensorMap) -> "VariantPlanner":
        given = None
        if path := variant.imatrix:
            given = parse_imatrix(inputs.contents[inputs.request.imatrices[path].content], path)
            if not any(slot.name in given.sums for slot in gguf_slots(model).values()):
                raise InputError(
                    f"{path} names no tensor of {model.source.id}. It was made for another model."
                )
        return cls(inputs, model, variant, tensor_map, given)

    @cached_property
    def _in_gguf(self) -> TensorMap:
        return TensorMap(self.model, gguf_slots(self.model))

    def _entry_in(self, imatrix: Imatrix, own: Slot) -> str | None:
        spec = own.spec
        if not (slot := own if own.name in self._in_gguf.stacks else self._in_gguf.slots.get(spec.name)):
            return None
        names = [slot.name, "output.weight"] if spec == self.model.head else [slot.name]
        entry, columns = next((name for name in names if name in imatrix.sums), None), spec.shape[-1]
        matrices = math.prod(self._in_gguf.shape(slot.name)[:-2])
        if entry and imatrix.sums[entry].size not in (columns, columns * matrices):
            raise InputError(
                f"{self.variant.imatrix} has {imatrix.sums[entry].size} values for {entry}, which has "
                f"{columns} columns. It was made for another model."
            )
        return entry

    def tensor(self, slot: Slot, choice: Choice) -> PlannedTensor:
        spec, fmt, method = slot.spec, ALL_FORMATS.get(choice.type), self.variant.solver
        if fmt is None or fmt.is_float:
            return PlannedTensor(slot, choice, None)
        if choice.is_as_published:
            return PlannedTensor(slot, choice, RTN)  # Which finds each value as it is.
        if self.model.is_mxfp4_expert(spec) and not self.inputs.request.recipe.allow_requantize:
            raise InputError(
                f"The experts of {self.model.source.id} are already quantized to MXFP4, and "
                f"{self.variant.label} would round {slot.name} again. Make a GGUF of four bits or more, "
                "which keeps them, or pass --allow-requantize and accept the errors of both roundings."
            )
        # Embeddings are looked up, not multiplied, so they have no inputs to measure.
        has_inputs = spec.role == Role.MATRIX or spec == self.model.head
        if not (method.uses_importance and has_inputs):
            return PlannedTensor(slot, choice, RTN)
        entry = self._entry_in(self.given, slot) if self.given and not slot.is_transposed else None
        if not (entry if self.given else slot.is_reached):
            reason = "not in the imatrix" if self.given else "no forward pass reaches it"
            reason = "only llama.cpp computes its inputs" if slot.is_transposed else reason
            noted = replace(choice, fallbacks=(*choice.fallbacks, f"{reason}, so made without data"))
            return PlannedTensor(slot, noted, RTN)
        feeds_back = fmt.takes_feedback and spec.shape[-1] % ROW_RUN == 0
        return PlannedTensor(slot, choice, method.folding(False) if feeds_back else IMATRIX, entry)

    def _attention_outputs(self) -> list[str]:
        """By Slot.name: the matrices that the KV cache's scales are kept beside."""
        model, slots = self.model, self.tensor_map.slots
        outputs = model.description.attention_outputs if model.can_run else []
        if model.can_run and language_config(model.config).get("kv_lora_rank"):
            cause = "Its attention caches a latent, which is not calibrated."
        elif not (outputs and slots.keys() >= set(outputs)):
            cause = "No attention in it shows its keys and values." if model.can_run else str(model.runnable)
        else:
            return [slots[name].name for name in outputs]
        raise InputError(f"The KV cache of {model.source.id} cannot be scaled. {cause} Leave out --kv-cache.")

    def scheme_policy(self) -> SafetensorsPolicy:
        variant, specs = self.variant, {slot.name: slot.spec for slot in self.tensor_map.slots.values()}
        assert variant.scheme is not None
        return SafetensorsPolicy(
            self.model, variant.label, variant.scheme, variant.group_columns, variant.rules, specs
        )

    def with_types(self, choices: Mapping[str, Choice], file_type: int = 0, tag: str = "") -> PlannedVariant:
        """`choices` are by Slot.name. The files' names end in `tag`."""
        request, container, label = self.inputs.request, self.variant.written_as, self.variant.label
        label += f"-{tag}" if tag and label.upper().rpartition("-")[2] != tag else ""
        stacks = self.tensor_map.stacks
        outputs = self._attention_outputs() if self.variant.scales_cache else ()
        choices = {**choices, **{name: replace(choices[name], scales_cache=True) for name in outputs}}
        tensors = {name: self.tensor(stack[0], choices[name]) for name, stack in stacks.items()}
        naming = Naming(request.name, label, request.recipe.split_size, file_type)
        layout = container.lay_out(self.tensor_map, choices, naming)
        method = self.variant.solver
        # In Q8_0 an effort has nothing to add, and the file keeps the source's own norms.
        is_idle = method in EFFORTS and not any(each.solver in EFFORTS for each in tensors.values())
        weighed = (
            name for name, each in tensors.items() if each.gains_from_folding and method.folds and not is_idle
        )
        measured = {slot.spec.module for name in weighed for slot in stacks[name]}
        kept = {slot.spec.module for name in stacks if choices[name].is_as_published for slot in stacks[name]}
        folds = [
            fold
            for fold in (self.model.folds if measured else ())
            if not measured.isdisjoint(fold.consumers) and kept.isdisjoint((fold.producer, *fold.consumers))
        ]
        return PlannedVariant(
            self.variant, self.tensor_map, tensors, layout, folds, warnings=list(self.tensor_map.warnings)
        )
