"""What a family declares so that llama.cpp computes what transformers does: keys, names and transforms."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from workers.containers.gguf.header import Metadata
from workers.containers.gguf.transforms import Transform

FEED_FORWARD = ("ffn_gate", "ffn_up", "ffn_down")


class Family:
    """A stem is a tensor's GGUF name without its block and suffix: `attn_q` for `blk.3.attn_q.weight`."""

    name: ClassVar[str]  # `general.architecture`
    keys: ClassVar[dict[str, str]]  # The config's fields that GGUF states as they are, with their keys.
    fixed: ClassVar[dict[str, tuple[Any, ...]]] = {}  # Fields that GGUF cannot state, and what it assumes.
    # Names within a block that the `gguf` package does not know, or gets wrong for this family.
    names: ClassVar[dict[str, str]] = {}

    def __init__(self, config: Any) -> None:
        self.config = config  # transformers' own, of the language model.

    def refusal(self) -> str | None:
        """Why llama.cpp would compute something else, if it would."""
        odd = (
            field for field, known in self.fixed.items() if getattr(self.config, field, known[0]) not in known
        )
        return next((f"{field} must be {self.fixed[field][0]!r}" for field in odd), None)

    def ignored_window(self) -> int | None:
        """A sliding window that the model has, and llama.cpp does not apply."""
        return None

    def unscaled_stems(self) -> tuple[str, ...]:
        """Matrices whose NVFP4 tensor scale llama.cpp loads, and then ignores or misapplies."""
        return ()

    def transforms(self) -> dict[str, Transform]:
        """By stem."""
        return {}

    def prediction_name(self, name: str) -> str | None:
        """For a tensor of a layer for multi-token prediction: its name within the block after the last."""
        return None

    def computed_tensors(self) -> dict[str, tuple[float, ...]]:
        """Float32 vectors that GGUF holds and the checkpoint does not."""
        return {}

    def settings(self) -> Metadata:
        """Keys without the family's prefix."""
        return {key: getattr(self.config, field, 0) for field, key in self.keys.items()}

    @classmethod
    def config_from_gguf(cls, settings: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
        """The inverse of `settings`, given the names of the file's tensors too."""
        stated = {field: settings[key] for field, key in cls.keys.items() if key in settings}
        return stated | {"tie_word_embeddings": "output.weight" not in names, "pad_token_id": None}
