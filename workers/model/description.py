"""A model as transformers builds it from a config: its tensors and their roles, and how to run it."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from importlib.metadata import version
from typing import Any

from torch import nn

from workers.model import library
from workers.model.config import forward_settings, language_config, without_keys
from workers.model.folds import find_folds
from workers.model.network import Unstreamable, Unsupported
from workers.model.rehearsal import Rehearsal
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
            self.skeleton = skeleton = Skeleton(json.dumps(settings), rope_divisors)
            self.shapes = skeleton.shapes()
            if max(size for shape in self.shapes.values() for size in shape) > MAX_DIMENSION:
                raise ValueError(f"a tensor is longer than the limit of {MAX_DIMENSION:,}")
            if skeleton.model.config.is_encoder_decoder:
                raise ValueError("it has an encoder, and is no causal language model")
            self._rehearsal = rehearsal = Rehearsal(skeleton)
        config = json.dumps(without_keys(settings, library.unread_token_ids(skeleton.model)), sort_keys=True)
        with _explained(Unstreamable, "It cannot be run a block at a time"):
            self.network = rehearsal.streamed(config, rope_divisors)
            self.blocks_that_read_experts = rehearsal.blocks_that_read_experts()
        self.config = skeleton.model.config.get_text_config()  # With transformers' defaults filled in.
        self.has_towers = self.config is not skeleton.model.config
        self.has_transposed_layers = any(map(library.is_transposed, skeleton.model.modules()))
        self.state_width = rehearsal.state_width()

    @property
    def vocabulary_size(self) -> int:
        return self.shapes[f"{self.network.tables[0]}.weight"][0]

    @property
    def context_length(self) -> int:
        lengths = (getattr(self.config, key, None) for key in _CONTEXT_KEYS)
        return next((length for length in lengths if isinstance(length, int) and length > 0), 2**20)

    @cached_property
    def folds(self) -> list[Fold]:
        return find_folds(self._rehearsal)

    def _as_rehearsed(self, name: str) -> str:
        expert = self.skeleton.expert_of(name)
        return f"{expert[0]}.0.{expert[2]}" if expert else name

    def is_used(self, name: str) -> bool:
        return self._as_rehearsed(name) in self._rehearsal.used

    @cached_property
    def _routers(self) -> set[str]:
        """The last matrix before a mixture that has a row for each expert, and gates that have one row."""
        routers, multiplied = set(), defaultdict[int | None, list[str]](list)
        for name in self._rehearsal.inputs:
            block, expert = self.network.block_of(name), self.skeleton.expert_of(name)
            if expert:
                count = len(self.skeleton.mixtures[expert[0]].down_proj)
                routers.update([each for each in multiplied[block] if self.shapes[each][0] == count][-1:])
            else:
                multiplied[block].append(name)
                routers.update([name] if self.shapes[name][0] == 1 else [])
        return routers

    def _role(self, name: str, shape: tuple[int, ...]) -> Role:
        module = self.skeleton.module(module_of(name))
        if len(shape) != 2:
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
        beside = self.skeleton.module(module_of(module_of(name))).children()
        is_recurrent = role == Role.MATRIX and any(isinstance(each, nn.Conv1d) for each in beside)
        return Part.LINEAR_ATTENTION if is_recurrent else None

    @cached_property
    def specs(self) -> dict[str, TensorSpec]:
        """The blocks' tensors, and those around them that text uses, in the order of their use."""
        first_readers: dict[tuple[Any, ...], str] = {}
        rehearsed = {}
        for name in dict.fromkeys([*self._rehearsal.used, *self._rehearsal.stand_ins.weights]):
            block, module, expert = (
                self.network.block_of(name),
                module_of(name),
                self.skeleton.expert_of(name),
            )
            if block is not None or name in self._rehearsal.used:
                role = self._role(name, shape := self.shapes[name])
                read = block, role, expert and expert[0], self._rehearsal.inputs.get(name, name)
                first = first_readers.setdefault(read, module)
                rehearsed[name] = TensorSpec(
                    name, role, shape, module, first, block, None, self._part(name, role)
                )
        return {spec.name: spec for each in rehearsed.values() for spec in self._for_every_expert(each)}

    def _for_every_expert(self, spec: TensorSpec) -> list[TensorSpec]:
        if not (expert := self.skeleton.expert_of(spec.name)):
            return [spec]
        specs = []
        for number in range(len(self.skeleton.mixtures[expert[0]].down_proj)):
            name, module, first = (
                each.replace(f"{expert[0]}.0.", f"{expert[0]}.{number}.")
                for each in (spec.name, spec.module, spec.input)
            )
            specs.append(TensorSpec(name, spec.role, spec.shape, module, first, spec.block, number))
        return specs


@lru_cache(maxsize=8)
def _described(settings: str, rope_divisors: tuple[float, ...]) -> Description:
    return Description(json.loads(settings), rope_divisors)


def describe(config: dict[str, Any], model: str, rope_divisors: tuple[float, ...] = ()) -> Description:
    model_type = str(config.get("model_type"))
    if not library.is_known(model_type):
        raise Unsupported(
            f"The architecture of {model}, {model_type!r}, is not supported: "
            f"transformers {version('transformers')} has no such language model."
        )
    try:
        return _described(json.dumps(forward_settings(config, f"config.json of {model}")), rope_divisors)
    except Unsupported as error:
        text = language_config(config)
        if isinstance(config.get("text_config"), dict) and library.causal_class(str(text.get("model_type"))):
            return describe(text, model)  # The towers may need a package that we lack.
        raise type(error)(f"{model} ({model_type}) is not supported. {error}") from None
