"""A source model: what its config, headers and tokenizer say about it, checked against each other."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from workers.containers.gguf.header import GgufHeader
from workers.containers.gguf.transforms import Transform
from workers.model.checkpoint import Checkpoint
from workers.model.network import Network, Unsupported
from workers.model.specs import Fold, Role, TensorSpec, input_groups, parameters
from workers.sources.adapter import Merge
from workers.sources.source import Source
from workers.tensors import FLOAT_TYPES, TensorEntry
from workers.tokenizer import SourceTokenizer

if TYPE_CHECKING:
    from workers.model.description import Description

_ACTIVE_EXPERTS_KEYS = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")


@dataclass(frozen=True, eq=False)
class Model:
    source: Source
    side_files: Mapping[str, bytes]
    checkpoint: Checkpoint
    packed: dict[str, dict[str, TensorEntry]]  # By the name of each matrix that is quantized already.
    config: dict[str, Any] = field(default_factory=dict)  # As it was saved.
    header: GgufHeader | None = None  # Of a GGUF source.
    source_transforms: Mapping[str, Transform] = field(default_factory=dict)  # What that GGUF did to tensors.
    merges: Mapping[str, Merge] = field(default_factory=dict)  # What an adapter does, by the source's names.
    warnings: tuple[str, ...] = ()
    # If we can run the model, these two; or else why not.
    runnable: tuple["Description", SourceTokenizer] | Unsupported = field(default_factory=Unsupported)

    @property
    def can_run(self) -> bool:
        return isinstance(self.runnable, tuple)

    def _run_with(self) -> tuple["Description", SourceTokenizer]:
        if isinstance(self.runnable, Unsupported):
            raise self.runnable
        return self.runnable

    @property
    def description(self) -> "Description":
        return self._run_with()[0]

    @property
    def tokenizer(self) -> SourceTokenizer:
        return self._run_with()[1]

    @property
    def network(self) -> Network:
        return self.description.network

    @property
    def model_type(self) -> str:
        return str(
            self.header.metadata["general.architecture"] if self.header else self.config.get("model_type")
        )

    @property
    def tensors(self) -> list[TensorSpec]:
        return self.checkpoint.tensors

    @cached_property
    def parameters(self) -> int:
        return parameters(self.tensors)

    @cached_property
    def head(self) -> TensorSpec | None:
        """The matrix that makes the logits: the embeddings, if they are tied."""
        by_role = {spec.role: spec for spec in reversed(self.tensors) if "per_layer" not in spec.name}
        return by_role.get(Role.HEAD) or by_role.get(Role.EMBEDDING)

    @cached_property
    def blocks(self) -> dict[int | None, list[TensorSpec]]:
        """Tensors by block. Those around the blocks are under None."""
        blocks = defaultdict(list)
        for spec in self.tensors:
            blocks[spec.block].append(spec)
        return blocks

    @property
    def around_blocks(self) -> list[TensorSpec]:
        """What every part of a forward pass holds: all outside the blocks but the embeddings and the head."""
        return [spec for spec in self.blocks[None] if not self.network.is_read_by_rows(spec.name)]

    @property
    def around_head(self) -> list[TensorSpec]:
        """What turning the head's inputs into logits needs."""
        return [*self.around_blocks, self.description.specs[self.network.head_weight]]

    @cached_property
    def experts(self) -> int:
        return 1 + max((spec.expert or 0 for spec in self.tensors), default=0)

    @cached_property
    def active_experts(self) -> int:
        """How many each token meets. Only estimates use it, so where the config is silent, eight will do."""
        config = self.description.config if self.can_run else None
        stated = (getattr(config, key, None) for key in _ACTIVE_EXPERTS_KEYS)
        return min(next((each for each in stated if isinstance(each, int) and each > 0), 8), self.experts)

    def _first_block_setting(self, key: str) -> object:
        config = self.description.config
        # Asking for a block's config needs `num_hidden_layers`, which some families lack.
        return getattr(config.per_layer_config[0] if config.is_heterogeneous else config, key, None)

    @cached_property
    def queries_per_key(self) -> int:
        heads, keys = (self._first_block_setting(f"num_{kind}_heads") for kind in ("attention", "key_value"))
        return heads // keys if isinstance(heads, int) and isinstance(keys, int) and keys else 1

    @cached_property
    def head_size(self) -> int:
        """Where the config is silent, a usual size will do: it only says which rows are solved together."""
        size = self._first_block_setting("head_dim")
        return size if isinstance(size, int) and size > 0 else 64

    @cached_property
    def dtype(self) -> str:
        """The float type that most of its weights have."""
        sizes = Counter({"BF16": 0})
        for entry in self.checkpoint.entries.values():
            is_float = entry.type in FLOAT_TYPES and entry.name not in self.packed
            sizes[entry.type] += math.prod(entry.shape) if is_float else -1
        return sizes.most_common(1)[0][0]

    @cached_property
    def folds(self) -> list[Fold]:
        """Where AWQ's scales can go. A tensor that is saved in another layout takes none."""
        names = {spec.name for spec in self.tensors}
        found = self.description.folds if self.can_run else []
        return [
            fold for fold in found if all(f"{m}.weight" in names for m in (fold.producer, *fold.consumers))
        ]

    @cached_property
    def _input_groups(self) -> dict[str, list[TensorSpec]]:
        groups = input_groups([*self.tensors, *self.checkpoint.others])
        return {spec.name: group for group in groups for spec in group}

    def sharing_input(self, spec: TensorSpec) -> list[TensorSpec]:
        return self._input_groups.get(spec.name, [spec])

    def input_module(self, spec: TensorSpec) -> str:
        """Where a matrix's input is measured. For tied embeddings, that is the head."""
        return self.network.head if spec == self.head else spec.module

    @cached_property
    def cuts(self) -> dict[str, list[TensorEntry]]:
        """What ingest reads a file's tensors as. Quantized ones are read as the parts that decoding needs."""
        parts: dict[str, dict[str, TensorEntry]] = defaultdict(dict)
        for part in (part for own in self.packed.values() for part in own.values()):
            parts[part.name.partition("[")[0]][part.name] = part
        return self.checkpoint.cuts | {name: list(own.values()) for name, own in parts.items()}

    def is_mxfp4_expert(self, spec: TensorSpec) -> bool:
        return spec.expert is not None and self.checkpoint.entries[spec.name].type == "MXFP4"

    def source_name(self, spec: TensorSpec) -> str:
        return self.checkpoint.entries[spec.name].name

    def source_type(self, spec: TensorSpec) -> str:
        entry = self.checkpoint.entries[spec.name]
        return self.dtype if entry.name in self.packed else entry.type
