"""What an architecture declares: its settings, its tensors, and their names and forms in GGUF."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Annotated, ClassVar

from pydantic import ConfigDict, Field

from cluster.documents import Value
from workers.architectures.transforms import Transform
from workers.containers.gguf_header import Metadata

MAX_BLOCKS = 1024
Count = Annotated[int, Field(gt=0, lt=2**31)]
BlockCount = Annotated[int, Field(gt=0, le=MAX_BLOCKS)]
Positive = Annotated[float, Field(gt=0, lt=1e30)]


class Role(StrEnum):
    EMBEDDING = "embedding"
    POSITIONS = "positions"
    HEAD = "head"
    MATRIX = "matrix"
    VECTOR = "vector"


@dataclass(frozen=True)
class TensorSpec:
    name: str  # In transformers' base model, without the checkpoint's prefix.
    gguf: str
    role: Role
    shape: tuple[int, ...]  # As GGUF has it: a matrix is [outputs, inputs].
    transform: Transform | None = None
    fused: str | None = None  # Matrices of one block with the same value read one input, and share a scale.
    block: int | None = None

    @property
    def source_shape(self) -> tuple[int, ...]:
        return self.transform.source_shape(self.shape) if self.transform else self.shape

    @property
    def stem(self) -> str:
        """`attn_q` for `blk.3.attn_q.weight`."""
        return self.gguf.split(".")[-2]


def input_groups(specs: Iterable[TensorSpec]) -> list[list[TensorSpec]]:
    """A block's matrices, grouped by the input that they read."""
    groups: dict[str, list[TensorSpec]] = {}
    for spec in specs:
        if spec.role == Role.MATRIX:
            groups.setdefault(spec.fused or spec.name, []).append(spec)
    return list(groups.values())


def linear(
    name: str,
    gguf: str,
    shape: tuple[int, int],
    *,
    bias: bool,
    transform: Transform | None = None,
    fused: str | None = None,
) -> list[TensorSpec]:
    weight = TensorSpec(f"{name}.weight", f"{gguf}.weight", Role.MATRIX, shape, transform, fused)
    offset = TensorSpec(f"{name}.bias", f"{gguf}.bias", Role.VECTOR, shape[:1], transform)
    return [weight, offset] if bias else [weight]


def norm(name: str, gguf: str, width: int, *, bias: bool = False) -> list[TensorSpec]:
    parts = ["weight", "bias"] if bias else ["weight"]
    return [TensorSpec(f"{name}.{part}", f"{gguf}.{part}", Role.VECTOR, (width,)) for part in parts]


class Architecture(Value):
    """The fields are the settings of config.json that matter, under transformers' names and defaults.

    Only they reach transformers and the cache keys, so a config cannot name code to run.
    """

    model_config = ConfigDict(extra="ignore")

    gguf_name: ClassVar[str]
    prefix: ClassVar[str]  # What checkpoints may put before the base model's names.
    blocks_module: ClassVar[str]
    final_norm_module: ClassVar[str]
    rotary_module: ClassVar[str | None] = None
    buffers: ClassVar[str]  # A pattern for saved tensors that are not weights.

    model_type: str
    vocab_size: Count
    tie_word_embeddings: bool

    @property
    @abstractmethod
    def width(self) -> int: ...

    @property
    @abstractmethod
    def block_count(self) -> int: ...

    @property
    @abstractmethod
    def context_length(self) -> int: ...

    @property
    def queries_per_key(self) -> int:
        return 1

    @property
    def unscaled_stems(self) -> tuple[str, ...]:
        """Matrices whose NVFP4 tensor scale llama.cpp loads, and then ignores or misapplies."""
        return ()

    @abstractmethod
    def input_tensors(self) -> list[TensorSpec]: ...

    @abstractmethod
    def block_tensors(self, block: int) -> list[TensorSpec]:
        """With names relative to the block."""

    @abstractmethod
    def final_norm_tensors(self) -> list[TensorSpec]: ...

    @abstractmethod
    def gguf_settings(self) -> Metadata:
        """Keys without the architecture's prefix."""

    def computed_tensors(self) -> dict[str, tuple[float, ...]]:
        """Float32 vectors that GGUF holds and the checkpoint does not."""
        return {}

    def tensors_of_block(self, block: int) -> list[TensorSpec]:
        return [
            replace(
                spec,
                name=f"{self.blocks_module}.{block}.{spec.name}",
                gguf=f"blk.{block}.{spec.gguf}",
                block=block,
            )
            for spec in self.block_tensors(block)
        ]

    @property
    def head(self) -> TensorSpec:
        """The matrix that makes the logits: the embeddings, if they are tied."""
        if self.tie_word_embeddings:
            return self.input_tensors()[0]
        return TensorSpec("lm_head.weight", "output.weight", Role.HEAD, (self.vocab_size, self.width))

    def tensors(self) -> list[TensorSpec]:
        blocks = [spec for block in range(self.block_count) for spec in self.tensors_of_block(block)]
        head = [] if self.tie_word_embeddings else [self.head]
        return [*self.input_tensors(), *blocks, *self.final_norm_tensors(), *head]
