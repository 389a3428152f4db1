"""A model without weights, into which any of them can be put for a while."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from workers.model import library
from workers.model.experts import expert_layer, expert_shapes, take_experts_apart
from workers.model.specs import module_of

_ABSENT = torch.empty(0, device="meta")


class Skeleton:
    def __init__(self, config_json: str, rope_divisors: Sequence[float], device: torch.device) -> None:
        self.model, self.saved = library.empty_model(config_json, rope_divisors, device)
        self.mixtures = take_experts_apart(self.model)
        tied = defaultdict(list)
        # The first of several names for one tensor stands for them all, and is the embeddings' if any is.
        for name in sorted(self.saved, key=lambda n: not isinstance(self.module(module_of(n)), nn.Embedding)):
            tied[id(self.saved[name])].append(name)
        self.tied = {name: names for names in tied.values() for name in names}

    @cached_property
    def loading(self) -> library.Loading:
        return library.Loading(self.model, self.saved)

    def expert_of(self, name: str) -> tuple[str, ...] | None:
        """For an expert's layer or tensor: its mixture's name, its number, and the rest of its own name."""
        found = re.fullmatch(r"(.*)\.(\d+)\.(.+)", name)
        return found.groups() if found and found[1] in self.mixtures else None

    def in_every_expert(self, name: str) -> list[str]:
        if not (expert := self.expert_of(name)):
            return [name]
        return [f"{expert[0]}.{n}.{expert[2]}" for n in range(len(self.mixtures[expert[0]].down_proj))]

    def module(self, name: str) -> Any:
        expert = self.expert_of(name)
        return (
            expert_layer(self.mixtures[expert[0]], *expert[1:]) if expert else self.model.get_submodule(name)
        )

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Tied tensors once, matrices as [outputs, inputs], and of each mixture the first expert."""
        shapes: dict[str, tuple[int, ...]] = {}
        for name, tensor in self.saved.items():
            module, _, last = name.rpartition(".")
            if module in self.mixtures and (parts := expert_shapes(self.mixtures[module], last)):
                shapes |= {f"{module}.0.{part}": shape for part, shape in parts.items()}
            elif self.tied[name][0] == name:
                shapes[name] = tuple(self._as_held(name, tensor).shape)
        return shapes

    def _as_held(self, name: str, tensor: Tensor) -> Tensor:
        if name in self.saved and not self.saved[name].is_floating_point():
            return tensor.to(self.saved[name].dtype)
        return tensor.t() if library.is_transposed(self.module(module_of(name))) else tensor

    def _set(self, name: str, tensor: Tensor) -> None:
        """Not by setattr, which demands a Parameter, and that would cut a tensor off from its gradient."""
        module, last = self.module(module_of(name)), name.rpartition(".")[2]
        (module._buffers if last in module._buffers else module._parameters)[last] = tensor

    @contextmanager
    def holding(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        """`weights` are by TensorSpec.name."""
        plain = {name: each for name, each in weights.items() if name in self.saved or self.expert_of(name)}
        if others := {name: tensor for name, tensor in weights.items() if name not in plain}:
            plain |= self.loading.convert(others)
        places = {place: tensor for name, tensor in plain.items() for place in self.tied.get(name, [name])}
        try:
            for place, tensor in places.items():
                self._set(place, self._as_held(place, tensor))
            yield
        finally:
            for place in places:
                self._set(place, self.saved.get(place, _ABSENT))
