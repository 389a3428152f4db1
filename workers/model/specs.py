"""One tensor of a model: its name, role and shape, and how it relates to its neighbours."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum


class Role(StrEnum):
    EMBEDDING = "embedding"
    POSITIONS = "positions"
    HEAD = "head"
    MATRIX = "matrix"
    ROUTER = "router"
    VECTOR = "vector"  # Also convolutions, and whatever else is never quantized.


class Part(StrEnum):
    """What a checkpoint may hold besides a plain decoder. Safetensors leave these unquantized by default."""

    TOWER = "a vision or audio tower, or its projector"
    PREDICTION = "multi-token prediction"
    LINEAR_ATTENTION = "linear attention"
    INDEXER = "the indexer of sparse attention"  # vLLM loads some of its matrices only as floats.
    UNUSED = "not used for text"
    OUTSIDE = "outside the language model's blocks"


IN_BLOCKS = (None, Part.LINEAR_ATTENTION, Part.INDEXER)


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """Each expert's matrix is a tensor of its own, and every matrix is [outputs, inputs]."""

    name: str  # In transformers' model. A tensor that the model does not hold as it is keeps its saved name.
    role: Role
    shape: tuple[int, ...]
    module: str  # Statistics of its input are kept under this name.
    input: str  # Equal for matrices that read one input. They share a Hessian and a tensor scale.
    block: int | None = None
    expert: int | None = None
    part: Part | None = None

    @property
    def is_reached(self) -> bool:
        """Whether calibration sees its inputs."""
        return self.part in IN_BLOCKS


@dataclass(frozen=True)
class Fold:
    """Dividing a module's outputs and multiplying its consumers' columns alike changes nothing."""

    producer: str
    consumers: tuple[str, ...]
    head_size: int = 1
    repeats: int = 1  # How many of the consumers' heads read each of the producer's.
    offset: float = 0  # A norm multiplies by offset + weight.


def parameters(specs: Iterable[TensorSpec]) -> int:
    return sum(math.prod(spec.shape) for spec in specs)


def input_groups(specs: Iterable[TensorSpec]) -> list[list[TensorSpec]]:
    """Matrices, grouped by the input that they read."""
    groups: dict[str, list[TensorSpec]] = {}
    for spec in specs:
        if spec.role == Role.MATRIX:
            groups.setdefault(spec.input, []).append(spec)
    return list(groups.values())


def kind_of(spec: TensorSpec) -> str:
    """The same for one matrix in all the experts of a mixture."""
    return spec.name if spec.expert is None else "{0}.*.{2}.{3}".format(*spec.name.rsplit(".", 3))


def module_of(name: str) -> str:
    return name.rpartition(".")[0]
