"""What a family declares so that llama.cpp computes what transformers does: keys, names and transforms."""

import re
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from gguf import GGUFValueType

from workers.containers.gguf.header import Metadata, Typed
from workers.containers.gguf.transforms import Share, Transform

if TYPE_CHECKING:
    from workers.model.description import Description

FEED_FORWARD = ("ffn_gate", "ffn_up", "ffn_down")
EXPERTS = tuple(f"{stem}_{kind}" for kind in ("exps", "shexp") for stem in FEED_FORWARD)
QUERY_KEY_VALUE = ("attn_q", "attn_k", "attn_v")
# llama.cpp refuses a file that has a tensor scale for any other matrix.
SCALED_STEMS = (
    *(*QUERY_KEY_VALUE, "attn_qkv", "attn_gate", "attn_output", *FEED_FORWARD, *EXPERTS),
    *("ssm_in", "ssm_out", "ssm_alpha", "ssm_beta", "output"),
)
# A config may say 12 for 12.0, and llama.cpp refuses an integer for these keys.
_FLOAT_KEYS = r"(epsilon|scale|softcapping)$"


def by_block(numbers: list[int]) -> Typed:
    return Typed(GGUFValueType.INT32, numbers)


def period_of(layer_types: list[str]) -> int | None:
    """N, if exactly every Nth block has full attention."""
    period = [*layer_types, "full_attention"].index("full_attention") + 1
    fits = all((kind == "full_attention") == (n % period == 0) for n, kind in enumerate(layer_types, 1))
    return period if fits else None


class Family:
    """A stem is a tensor's GGUF name without its block and suffix: `attn_q` for `blk.3.attn_q.weight`."""

    name: str  # `general.architecture`
    keys: ClassVar[dict[str, str]]  # The config's fields that GGUF states as they are, with their keys.
    fixed: ClassVar[dict[str, tuple[Any, ...]]] = {}  # Fields that GGUF cannot state, and what it assumes.
    # Names that the `gguf` package does not know, or gets wrong for this family. In a block, without it.
    names: dict[str, str] = {}
    prefix: ClassVar[str] = "model"  # What that package's names for this family start with.

    def __init__(self, description: "Description", saved: Mapping[str, Any]) -> None:
        self.config = description.config  # transformers' own, of the language model.
        self.shapes, self.saved = description.skeleton.shapes, saved  # That is config.json, towers and all.

    def refusal(self) -> str | None:
        """Why llama.cpp would compute something else, if it would."""
        odd = (
            field for field, known in self.fixed.items() if getattr(self.config, field, known[0]) not in known
        )
        return next((f"{field} must be {self.fixed[field][0]!r}" for field in odd), None)

    def warnings(self) -> list[str]:
        """Where llama.cpp differs a little, or only in long texts."""
        return []

    def unscaled_stems(self) -> tuple[str, ...]:
        """Matrices whose NVFP4 tensor scale llama.cpp loads, and then ignores or misapplies."""
        return ()

    def transforms(self) -> dict[str, Transform]:
        """By stem. With `.weight` after it, the bias is left alone."""
        return {}

    def shares(self) -> dict[str, dict[str, Share]]:
        """For a block's modules that GGUF holds as several: the rows of each stem."""
        return {}

    def prediction_name(self, name: str) -> str | None:
        """For a tensor of a layer for multi-token prediction: its name within the block after the last."""
        return None

    def computed_tensors(self) -> dict[str, tuple[float, ...]]:
        """Float32 vectors that GGUF holds and the checkpoint does not."""
        return {}

    def settings(self) -> Metadata:
        """Keys without the family's prefix."""
        stated = {key: getattr(self.config, field, None) or 0 for field, key in self.keys.items()}
        return {key: float(each) if re.search(_FLOAT_KEYS, key) else each for key, each in stated.items()}

    @classmethod
    def config_from_gguf(cls, settings: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
        """The inverse of `settings`, given the names of the file's tensors too."""
        stated = {field: settings[key] for field, key in cls.keys.items() if key in settings}
        return stated | {"tie_word_embeddings": "output.weight" not in names, "pad_token_id": None}

    @classmethod
    def keys_without(cls, *fields: str) -> dict[str, str]:
        return {field: key for field, key in cls.keys.items() if field not in fields}
