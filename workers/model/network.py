"""What a task must know to run a model a block at a time. It holds no weights, and enters cache keys."""

from cluster.documents import Value
from cluster.errors import InputError


class Unsupported(InputError):
    """We cannot run this model. What needs no forward pass and no conversion may still be made of it."""


class Unstreamable(Unsupported):
    """transformers runs this model, but a block at a time it would give other logits."""


class Network(Value):
    config: str  # JSON, with only what decides the forward pass.
    rope_divisors: tuple[float, ...]  # A GGUF states Llama 3's rope scaling only as these.
    blocks: str  # The module that lists them.
    block_count: int
    result_length: int | None  # Of the tuple that a block returns. None if it returns one tensor.
    tables: tuple[str, ...]  # The modules that look each token up, the input embeddings first.
    rereads_tables: bool = False  # Blocks after the first use what was looked up.
    head: str  # The module that makes the logits.
    head_weight: str  # Its matrix, which is the embeddings' if they are tied.

    @property
    def ties_head(self) -> bool:
        return self.head_weight != f"{self.head}.weight"

    def block_of(self, name: str) -> int | None:
        is_inside = name.startswith(f"{self.blocks}.")
        return int(name.removeprefix(f"{self.blocks}.").partition(".")[0]) if is_inside else None

    def is_read_by_rows(self, name: str) -> bool:
        """Whether a tensor is as long as the vocabulary, and so never held whole."""
        return name.endswith(".weight") and name.removesuffix(".weight") in (self.head, *self.tables)
