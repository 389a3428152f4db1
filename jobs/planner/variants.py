"""A planned variant: every tensor's type and method, and every file to the byte."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from jobs.planner.corpus import Corpus
from jobs.planner.request import DataFile
from jobs.policy.hardware import Hardware, hardware_for
from jobs.policy.methods import EFFORTS, RTN, Method
from jobs.policy.rules import Choice
from jobs.recipes.checks import Gates
from jobs.recipes.recipe import Variant
from quantfleet_kernels.formats import ALL_FORMATS
from workers.containers.base import Container, Layout, PlannedFile, Slot, TensorMap
from workers.model.specs import Fold, TensorSpec
from workers.sources.source import RemoteFile
from workers.tensors import stored_bytes


class PlannedTensor(NamedTuple):
    slot: Slot
    choice: Choice
    solver: Method | None  # How its codes are chosen, with or without AWQ. None if it is not quantized.
    imatrix_entry: str | None = None  # In an imatrix file that was given.

    @property
    def spec(self) -> TensorSpec:
        return self.slot.spec

    @property
    def type(self) -> str:
        return self.choice.type

    @property
    def uses_importance(self) -> bool:
        return self.solver is not None and self.solver.uses_importance

    @property
    def gains_from_folding(self) -> bool:
        """FP8's error is a share of each weight and input, whatever they are scaled by."""
        return self.uses_importance and not ALL_FORMATS[self.type].is_fp8


@dataclass(frozen=True)
class Target:
    size: int  # Of the files together.
    budget: int  # What that leaves for the tensors that have options.
    options: dict[str, dict[str, int]]  # By Slot.name or module: each type that it may take, and its size.
    floor: dict[str, int]  # Their sizes in the largest fixed mix that fits, if one does.
    measured: dict[str, list[str]]  # The options that are encoded and compared. Wider ones are extrapolated.
    tag: str = ""  # The mix that its GGUF files are named after.
    modules: dict[str, list[str]] = field(default_factory=dict)  # Where vLLM fuses: each one's slots.
    folded_for: dict[str, str] = field(default_factory=dict)  # The type that AWQ assumes for a slot.

    def members(self, name: str) -> list[str]:
        return self.modules.get(name, [name])


@dataclass(frozen=True)
class PlannedVariant:
    settings: Variant  # With the recipe's filled in.
    tensor_map: TensorMap
    tensors: dict[str, PlannedTensor]  # By Slot.name. The first of a stack of experts stands for them all.
    layout: Layout
    folds: list[Fold]
    statistics: Corpus | DataFile | None = None  # Text, or an imatrix.
    attachments: dict[str, RemoteFile] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    target: Target | None = None

    @property
    def name(self) -> str:
        return self.settings.label

    @property
    def container(self) -> Container:
        return self.settings.written_as

    @property
    def gates(self) -> Gates:
        return self.settings.gates or Gates()

    @property
    def files(self) -> list[PlannedFile]:
        return self.layout.files

    def tensor(self, name: str) -> PlannedTensor:
        """By TensorSpec.name."""
        return self.tensor_in(self.tensor_map.slots[name])

    def tensor_in(self, slot: Slot) -> PlannedTensor:
        return PlannedTensor(slot, *self.tensors[slot.name][1:])

    def parameters(self, tensor: PlannedTensor) -> int:
        return math.prod(self.tensor_map.shape(tensor.slot.name))

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def bits_per_weight(self) -> float:
        entries = (entry for file in self.files for entry in file.table)
        return 8 * sum(stored_bytes(*entry[1:]) for entry in entries) / self.tensor_map.parameters

    @cached_property
    def method(self) -> Method:
        """The most that any of its tensors gets."""
        if self.target:  # It may come to have any type.
            return self.settings.solver
        solvers = (tensor.solver for tensor in self.tensors.values() if tensor.solver)
        best = max(
            solvers, key=lambda each: (each.in_order, each.uses_hessians, each.uses_importance), default=RTN
        )
        return best.folding(bool(self.folds))

    @property
    def folds_gently(self) -> bool:
        """Then the scales do not depend on the types, and variants share them and their Hessians."""
        return self.settings.solver in EFFORTS and self.container.rounds_inputs

    @cached_property
    def rounds_activations(self) -> bool:
        """Or the KV cache."""
        return any(each.choice.activations or each.choice.scales_cache for each in self.tensors.values())

    @cached_property
    def hardware(self) -> Hardware | None:
        types = {tensor.slot: tensor.choice for tensor in self.tensors.values()}
        return hardware_for(self.tensor_map.model.config, types) if self.settings.scheme else None

    @property
    def matrix_bits(self) -> float:
        """The mean over what is quantized. The ends are often wider, and count only if nothing else is."""
        quantized = [tensor for tensor in self.tensors.values() if tensor.solver]
        counted = [tensor for tensor in quantized if tensor.spec.block is not None] or quantized
        bits = [ALL_FORMATS[tensor.type].bits for tensor in counted]
        return fmean(bits, list(map(self.parameters, counted))) if counted else 16
