"""A model as transformers builds it from a config: its tensors and their roles, and how to run it."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import nn

from workers.model import library
from workers.model.config import forward_settings, language_config, without_keys
from workers.model.folds import find_folds
from workers.model.network import Unstreamable, Unsupported
from workers.model.rehearsal import Rehearsal, StreamedRehearsal
from workers.model.skeleton import Skeleton
from workers.model.specs import Fold, Part, Role, TensorSpec, module_of

MAX_DIMENSION = 2**26
_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


@contextmanager
def _explained(kind: type[Unsupported], saying: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The code of a family that we have never met can raise anything.
        cause = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
        raise kind(f"{saying}: {cause}.") from None


class Description:
    def __init__(self, settings: dict[str, Any], rope_divisors: tuple[float, ...]) -> None:
        with _explained(Unsupported, "transformers cannot run a model with its settings"):
            self.skeleton = skeleton = Skeleton(json.dumps(settings), rope_divisors, torch.device("cpu"))
            if max(size for shape in skeleton.shapes.values() for size in shape) > MAX_DIMENSION:
                raise ValueError(f"a tensor is longer than the limit of {MAX_DIMENSION:,}")
            self._rehearsal = Rehearsal(skeleton)
        config = json.dumps(without_keys(settings, library.unread_token_ids(skeleton.model)), sort_keys=True)
        with _explained(Unstreamable, "It cannot be run a block at a time"):
            self.streamed = self._stream(config, rope_divisors)
        self.network, self.state_width = self.streamed.network, self.streamed.state_width()
        self.config = skeleton.model.config.get_text_config()  # With transformers' defaults filled in.
        self.has_towers = self.config is not skeleton.model.config
        self.has_transposed_layers = any(map(library.is_transposed, skeleton.model.modules()))
        self.vocabulary_size = skeleton.shapes[f"{self.network.tables[0]}.weight"][0]
        lengths = (getattr(self.config, key, None) for key in _CONTEXT_KEYS)
        self.context_length = next((each for each in lengths if isinstance(each, int) and each > 0), 2**20)

    def _stream(self, config: str, rope_divisors: tuple[float, ...]) -> StreamedRehearsal:
        outline = self._rehearsal.outline(config, rope_divisors)
        for network in (outline, outline.model_copy(update={"rereads_tables": True})):
            if (streamed := StreamedRehearsal(self._rehearsal, network)).is_exact:
                return streamed
        raise ValueError("that gives other logits than running it whole")

    @cached_property
    def folds(self) -> list[Fold]:
        return find_folds(self._rehearsal, self.network)

    @cached_property
    def blocks_that_read_experts(self) -> set[int | None]:
        blocks = {self.network.block_of(name) for name in self.skeleton.mixtures}
        alike: dict[tuple[str, ...], list[int]] = defaultdict(list)  # One of each kind is tried.
        for block in sorted(block for block in blocks if block is not None):
            module = self.skeleton.module(self.network.blocks)[block]
            alike[tuple(name for name, _ in module.named_modules())].append(block)
        return {block for kind in alike.values() if self.streamed.reads_experts(kind[0]) for block in kind}

    @cached_property
    def _routers(self) -> set[str]:
        """The last matrix before a mixture that has a row for each expert, and gates that have one row."""
        routers, by_rows = set(), defaultdict[int, list[str]](list)
        for name in self._rehearsal.inputs:
            if self.skeleton.expert_of(name):
                routers.update(by_rows[len(self.skeleton.in_every_expert(name))][-1:])
            else:
                by_rows[self.skeleton.shapes[name][0]].append(name)
        return routers.union(by_rows[1])

    def _role(self, name: str) -> Role:
        module = self.skeleton.module(module_of(name))
        if len(self.skeleton.shapes[name]) != 2:
            return Role.VECTOR
        if isinstance(module, nn.Embedding):
            return Role.EMBEDDING if module_of(name) in self.network.tables else Role.POSITIONS
        if name == self.network.head_weight:
            return Role.HEAD
        if name in self._routers:
            return Role.ROUTER
        # A layer whose weight is used in some other way has no input to measure.
        is_plain = name in self._rehearsal.inputs or name not in self._rehearsal.used
        return Role.MATRIX if isinstance(module, library.LINEAR_LAYERS) and is_plain else Role.VECTOR

    def _part(self, name: str, role: Role) -> Part | None:
        if name not in self._rehearsal.used:
            return Part.UNUSED
        if self.network.block_of(name) is None:
            return Part.OUTSIDE if role == Role.MATRIX else None
        if role == Role.MATRIX and ".indexer." in name:
            return Part.INDEXER
        beside = self.skeleton.model.get_submodule(module_of(module_of(name))).children()
        is_recurrent = role == Role.MATRIX and any(isinstance(each, nn.Conv1d) for each in beside)
        return Part.LINEAR_ATTENTION if is_recurrent else None

    @cached_property
    def specs(self) -> dict[str, TensorSpec]:
        """The blocks' tensors, and those around them that text uses, in the order of their use."""
        skeleton, rehearsal, specs = self.skeleton, self._rehearsal, {}
        first_readers: dict[tuple[Any, ...], str] = {}
        in_blocks = (name for name in skeleton.shapes if self.network.block_of(name) is not None)
        for name in dict.fromkeys([*rehearsal.used, *in_blocks]):
            block, expert, role = self.network.block_of(name), skeleton.expert_of(name), self._role(name)
            read = block, role, expert and expert[0], rehearsal.inputs.get(name, name)
            first, part = first_readers.setdefault(read, module_of(name)), self._part(name, role)
            copies = zip(skeleton.in_every_expert(name), skeleton.in_every_expert(first), strict=True)
            for number, (own, reader) in enumerate(copies):
                place = block, number if expert else None, part
                specs[own] = TensorSpec(own, role, skeleton.shapes[name], module_of(own), reader, *place)
        return specs

    @cached_property
    def attention_outputs(self) -> list[str]:
        """The last matrix of each module that attends to keys and values."""
        matrices = (spec for spec in self.specs.values() if spec.role == Role.MATRIX and spec.is_reached)
        last = {module_of(spec.module): spec.name for spec in matrices}
        return [name for module, name in last.items() if module in self._rehearsal.attentions]

    @cached_property
    def by_block(self) -> dict[int | None, list[TensorSpec]]:
        """In the order of their use, which a checkpoint does not keep."""
        blocks = defaultdict(list)
        for spec in self.specs.values():
            blocks[spec.block].append(spec)
        return blocks


@lru_cache(maxsize=8)
def _described(settings: str, rope_divisors: tuple[float, ...]) -> Description:
    return Description(json.loads(settings), rope_divisors)


def describe(config: dict[str, Any], model: str, rope_divisors: tuple[float, ...] = ()) -> Description:
    if not library.is_known(model_type := str(config.get("model_type"))):
        raise Unsupported(
            f"The architecture of {model}, {model_type!r}, is not supported: "
            f"transformers {library.VERSION} has no such language model."
        )
    config = config | {"model_type": library.RUNS_AS.get(model_type, model_type)}
    try:
        return _described(json.dumps(forward_settings(config, f"config.json of {model}")), rope_divisors)
    except Unsupported as error:
        text = language_config(config)
        if isinstance(config.get("text_config"), dict) and library.causal_class(str(text.get("model_type"))):
            return describe(text, model)  # The towers may need a package that we lack.
        raise type(error)(f"{model} ({model_type}) is not supported. {error}") from None
