"""One tensor of a model: its names, role and shape, and how it relates to its neighbours."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from workers.architectures.transforms import Transform, ValueHeads


class Role(StrEnum):
    EMBEDDING = "embedding"
    POSITIONS = "positions"
    HEAD = "head"
    MATRIX = "matrix"
    ROUTER = "router"
    VECTOR = "vector"  # Also convolutions, and whatever else is never quantized.


class Part(StrEnum):
    """Beside a plain decoder. Safetensors variants leave these unquantized by default."""

    TOWER = "a vision or audio tower, or its projector"
    PREDICTION = "multi-token prediction"
    LINEAR_ATTENTION = "linear attention"
    UNKNOWN = "outside the language model's blocks"


@dataclass(frozen=True)
class TensorSpec:
    """Each expert's matrix is a tensor of its own. GGUF stacks them under one name."""

    name: str  # In transformers' base model, without the checkpoint's prefix.
    gguf: str
    role: Role
    shape: tuple[int, ...]  # As GGUF has it: a matrix is [outputs, inputs].
    transform: Transform | None = None
    fused: str | None = None  # Matrices of one block with the same value read one input, and share a scale.
    block: int | None = None
    expert: int | None = None
    part: Part | None = None

    @property
    def source_shape(self) -> tuple[int, ...]:
        return self.transform.source_shape(self.shape) if self.transform else self.shape

    @property
    def stem(self) -> str:
        """`attn_q` for `blk.3.attn_q.weight`."""
        return re.sub(r"^blk\.\d+\.|\.(weight|bias)$", "", self.gguf)

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def in_gguf(self) -> str:
        return unstacked_name(self.gguf, self.expert)

    @property
    def is_reached(self) -> bool:
        """Whether our forward passes use it."""
        return self.part in (None, Part.LINEAR_ATTENTION)

    @property
    def shuffle(self) -> ValueHeads | None:
        """Set if GGUF has the columns in another order."""
        return (
            self.transform if isinstance(self.transform, ValueHeads) and self.transform.in_columns else None
        )


def unstacked_name(name: str, expert: int | None) -> str:
    return name if expert is None else f"{name}[{expert}]"


@dataclass(frozen=True)
class Fold:
    """Dividing a module's outputs and multiplying its consumers' columns alike changes nothing."""

    producer: str
    consumers: tuple[str, ...]
    head_size: int = 1
    repeats: int = 1  # How many of the consumers' heads read each of the producer's.


def input_groups(specs: Iterable[TensorSpec]) -> list[list[TensorSpec]]:
    """Matrices, grouped by the input that they read."""
    groups: dict[tuple[int | None, str], list[TensorSpec]] = {}
    for spec in specs:
        if spec.role == Role.MATRIX:
            groups.setdefault((spec.block, spec.fused or spec.name), []).append(spec)
    return list(groups.values())


def gguf_stacks(specs: Iterable[TensorSpec]) -> dict[str, list[TensorSpec]]:
    """By GGUF name: one tensor, or all the experts that share it."""
    stacks: dict[str, list[TensorSpec]] = {}
    for spec in specs:
        stacks.setdefault(spec.gguf, []).append(spec)
    return stacks


def linear(
    name: str,
    gguf: str,
    shape: tuple[int, int],
    *,
    bias: bool = False,
    transform: Transform | None = None,
    fused: str | None = None,
) -> list[TensorSpec]:
    weight = TensorSpec(f"{name}.weight", f"{gguf}.weight", Role.MATRIX, shape, transform, fused)
    offset = TensorSpec(f"{name}.bias", f"{gguf}.bias", Role.VECTOR, shape[:1], transform)
    return [weight, offset] if bias else [weight]


def norm(
    name: str, gguf: str, width: int, *, bias: bool = False, transform: Transform | None = None
) -> list[TensorSpec]:
    parts = ["weight", "bias"] if bias else ["weight"]
    return [
        TensorSpec(f"{name}.{part}", f"{gguf}.{part}", Role.VECTOR, (width,), transform) for part in parts
    ]
