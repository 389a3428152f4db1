"""A planned variant: every tensor's type and method, and every file to the byte."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import TypeVar

from jobs.planner.corpus import Corpus
from jobs.planner.request import DataFile
from jobs.policy.rules import Choice
from jobs.recipes.checks import Gates
from jobs.recipes.recipe import Variant
from quantfleet_kernels.formats import ALL_FORMATS
from workers.architectures.specs import Fold, TensorSpec
from workers.containers.safetensors.schemes import SCHEMES, Scheme
from workers.sources.source import RemoteFile
from workers.tensors import TensorInfo

T = TypeVar("T")


@dataclass(frozen=True)
class PlannedTensor:
    spec: TensorSpec
    name: str  # In the variant's files.
    choice: Choice
    solver: str | None  # rtn, imatrix or gptq. None if it is not quantized.
    imatrix_entry: str | None = None

    @property
    def type(self) -> str:
        return self.choice.type


@dataclass(frozen=True)
class PlannedFile:
    name: str
    header: bytes
    table: tuple[TensorInfo, ...]
    size: int


@dataclass(frozen=True)
class Target:
    size: int  # Of the files together.
    budget: int  # What that leaves for the tensors that have options.
    options: dict[str, dict[str, int]]  # By GGUF name: each type that it may take, and its size then.
    floor: dict[str, int]  # Their sizes in the largest fixed mix that fits, if one does.


@dataclass(frozen=True)
class PlannedVariant:
    settings: Variant  # With the recipe's filled in.
    tensors: list[PlannedTensor]
    files: list[PlannedFile]
    bits_per_weight: float
    statistics: Corpus | DataFile | None = None  # Text, or an imatrix.
    folds: list[Fold] = field(default_factory=list)  # With whole names.
    side_files: dict[str, bytes] = field(default_factory=dict)
    attachments: dict[str, RemoteFile] = field(default_factory=dict)
    dropped: dict[str, str] = field(default_factory=dict)  # Tensors that only this variant leaves out.
    warnings: list[str] = field(default_factory=list)
    prefix: str = ""  # Before the language model's names, in safetensors.
    target: Target | None = None

    @property
    def name(self) -> str:
        return self.settings.label

    @property
    def scheme(self) -> Scheme | None:
        return SCHEMES.get(self.settings.type)

    @property
    def gates(self) -> Gates:
        return self.settings.gates or Gates()

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def method(self) -> str:
        solvers = {tensor.solver for tensor in self.tensors}
        return method_name(
            next((name for name in ("gptq", "imatrix") if name in solvers), "rtn"), bool(self.folds)
        )

    @property
    def matrix_bits(self) -> float:
        """The mean over what is quantized. The ends are often wider, and count only if nothing else is."""
        quantized = [tensor for tensor in self.tensors if tensor.solver]
        counted = [tensor for tensor in quantized if tensor.spec.block is not None] or quantized
        sizes = [math.prod(tensor.spec.shape) for tensor in counted]
        return fmean([ALL_FORMATS[tensor.type].bits for tensor in counted], sizes) if counted else 16


def method_name(solver: str, is_smoothed: bool) -> str:
    return {"gptq": "awq+gptq", "imatrix": "awq"}.get(solver, solver) if is_smoothed else solver


def into_parts(groups: Iterable[Sequence[T]], size_of: Callable[[T], int], limit: int) -> list[list[T]]:
    """Groups are never cut, so one that is larger than `limit` gets a part to itself."""
    parts: list[list[T]] = [[]]
    filled = 0
    for group in groups:
        size = sum(map(size_of, group))
        if parts[-1] and filled + size > limit:
            parts.append([])
            filled = 0
        parts[-1] += group
        filled += size
    return parts
