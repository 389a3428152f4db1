"""What an architecture declares: its settings, its tensors, and their names and forms in GGUF."""

from abc import abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Annotated, Any, ClassVar

from pydantic import ConfigDict, Field

from cluster.documents import Value
from workers.architectures.specs import Fold, Role, TensorSpec
from workers.containers.gguf.header import Metadata

MAX_BLOCKS = 1024
Count = Annotated[int, Field(gt=0, lt=2**31)]
BlockCount = Annotated[int, Field(gt=0, le=MAX_BLOCKS)]
Positive = Annotated[float, Field(gt=0, lt=1e30)]


class Architecture(Value):
    """The fields are the settings of config.json that matter, under transformers' names and defaults.

    Only they reach transformers and the cache keys, so a config cannot name code to run.
    """

    model_config = ConfigDict(extra="ignore")

    gguf_name: ClassVar[str]
    gguf_keys: ClassVar[dict[str, str]]  # The fields that GGUF states as they are, with their keys.
    prefixes: ClassVar[tuple[str, ...]]  # What checkpoints may put before the base model's names.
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
    def gguf_refusal(self) -> str | None:
        """Why llama.cpp would compute something else, if it would."""
        return None

    @property
    def vllm_refusal(self) -> str | None:
        return None

    @property
    def attention_span(self) -> int:
        """Beyond this many tokens, attention is no longer plainly causal."""
        return self.context_length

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
    def folds(self, block: int) -> list[Fold]:
        """With names relative to the block."""

    def prediction_tensors(self) -> list[TensorSpec]:
        """Layers for multi-token prediction, which no forward pass reaches."""
        return []

    def gguf_settings(self) -> Metadata:
        """Keys without the architecture's prefix."""
        return {key: getattr(self, field) for field, key in self.gguf_keys.items()}

    @classmethod
    def config_from_gguf(cls, settings: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
        """The inverse of `gguf_settings`, given the names of the file's tensors too."""
        stated = {field: settings[key] for field, key in cls.gguf_keys.items() if key in settings}
        return stated | {"tie_word_embeddings": "output.weight" not in names}

    def computed_tensors(self) -> dict[str, tuple[float, ...]]:
        """Float32 vectors that GGUF holds and the checkpoint does not."""
        return {}

    def tensors_of_block(self, block: int) -> list[TensorSpec]:
        return list(_placed(self, block))

    @property
    def head(self) -> TensorSpec:
        """The matrix that makes the logits: the embeddings, if they are tied."""
        if self.tie_word_embeddings:
            return self.input_tensors()[0]
        return TensorSpec("lm_head.weight", "output.weight", Role.HEAD, (self.vocab_size, self.width))

    def tensors(self) -> list[TensorSpec]:
        """Those of a forward pass."""
        blocks = [spec for block in range(self.block_count) for spec in self.tensors_of_block(block)]
        head = [] if self.tie_word_embeddings else [self.head]
        return [*self.input_tensors(), *blocks, *self.final_norm_tensors(), *head]


@lru_cache(maxsize=MAX_BLOCKS)
def _placed(architecture: Architecture, block: int) -> tuple[TensorSpec, ...]:
    return tuple(place(architecture.block_tensors(block), f"{architecture.blocks_module}.{block}", block))


def place(specs: list[TensorSpec], module: str, block: int) -> list[TensorSpec]:
    """Give whole names to a block's tensors."""
    return [
        replace(spec, name=f"{module}.{spec.name}", gguf=f"blk.{block}.{spec.gguf}", block=block)
        for spec in specs
    ]
