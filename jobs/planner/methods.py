"""Decides how each tensor's codes are chosen, and where AWQ's scales go."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cluster.errors import InputError
from jobs.planner.model import Model
from jobs.planner.request import Inputs
from jobs.planner.variants import PlannedTensor
from jobs.policy.rules import Choice
from jobs.recipes.recipe import Variant
from quantfleet_kernels.formats import ALL_FORMATS
from workers.architectures.specs import Fold, Role, TensorSpec
from workers.containers.gguf.imatrix import Imatrix, parse_imatrix


@dataclass(frozen=True)
class Methods:
    model: Model
    variant: Variant
    given: Imatrix | None

    @classmethod
    def of(cls, inputs: Inputs, model: Model, variant: Variant) -> "Methods":
        given = None
        if path := variant.imatrix:
            given = parse_imatrix(inputs.contents[inputs.request.imatrices[path].content], path)
            if not any(spec.gguf in given.sums for spec in model.tensors):
                raise InputError(
                    f"{path} names no tensor of {model.source.id}. It was made for another model."
                )
        return cls(model, variant, given)

    def _entry_in(self, imatrix: Imatrix, spec: TensorSpec) -> str | None:
        names = [spec.gguf, "output.weight"] if spec == self.model.head else [spec.gguf]
        entry, columns = next((name for name in names if name in imatrix.sums), None), spec.shape[-1]
        if entry and imatrix.sums[entry].size not in (columns, columns * len(self.model.stacks[spec.gguf])):
            raise InputError(
                f"{self.variant.imatrix} has {imatrix.sums[entry].size} values for {entry}, which has "
                f"{columns} columns. It was made for another model."
            )
        return entry

    def plan(self, spec: TensorSpec, name: str, choice: Choice) -> PlannedTensor:
        fmt = ALL_FORMATS.get(choice.type)
        if fmt is None or fmt.is_float:
            return PlannedTensor(spec, name, choice, None)
        # Embeddings are looked up, not multiplied, so they have no inputs to measure.
        has_inputs = spec.role == Role.MATRIX or spec == self.model.head
        if self.variant.method == "rtn" or not (fmt.uses_importance and has_inputs):
            return PlannedTensor(spec, name, choice, "rtn")
        if self.given:
            entry, reason = self._entry_in(self.given, spec), "not in the imatrix"
        else:
            entry, reason = (
                (spec.gguf or spec.name) if spec.is_reached else None,
                "no forward pass reaches it",
            )
        if not entry:
            noted = replace(choice, fallbacks=(*choice.fallbacks, f"{reason}, so made without data"))
            return PlannedTensor(spec, name, noted, "rtn")
        feeds_back = "gptq" in str(self.variant.method) and fmt.takes_feedback
        return PlannedTensor(spec, name, choice, "gptq" if feeds_back else "imatrix", entry)

    def folds(self, tensors: Sequence[PlannedTensor]) -> list[Fold]:
        measured = {tensor.spec.module for tensor in tensors if tensor.imatrix_entry}
        if "awq" not in str(self.variant.method) or not measured:
            return []
        architecture, folds = self.model.architecture, []
        for block in range(architecture.block_count):
            within = f"{architecture.blocks_module}.{block}."
            for fold in architecture.folds(block):
                consumers = tuple(within + module for module in fold.consumers)
                if not measured.isdisjoint(consumers):
                    folds.append(replace(fold, producer=within + fold.producer, consumers=consumers))
        return folds
