"""A model without weights, into which any of them can be put for a while."""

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
    def __init__(self, config_json: str, rope_divisors: Sequence[float] = ()) -> None:
        self.model = library.empty_model(config_json, rope_divisors)
        self.saved = self.model.state_dict(keep_vars=True)  # All that a checkpoint may fill.
        self.mixtures = take_experts_apart(self.model)
        tied = defaultdict(list)
        for name in sorted(
            self.saved, key=lambda name: not isinstance(self.module(module_of(name)), nn.Embedding)
        ):
            tied[id(self.saved[name])].append(name)
        self.tied = {name: names for names in tied.values() for name in names}  # The first names them all.

    @cached_property
    def loading(self) -> library.Loading:
        return library.Loading(self.model)

    def expert_of(self, name: str) -> tuple[str, str, str] | None:
        """For an expert's tensor: its mixture's name, its number, and the rest of its own name."""
        mixture, *rest = name.rsplit(".", 3)
        return (
            (mixture, rest[0], ".".join(rest[1:])) if mixture in self.mixtures and rest[0].isdigit() else None
        )

    def module(self, name: str) -> Any:
        if expert := self.expert_of(f"{name}.weight"):
            return expert_layer(self.mixtures[expert[0]], expert[1], module_of(expert[2]))
        return self.model.get_submodule(name)

    def shapes(self, most_experts: int | None = None) -> dict[str, tuple[int, ...]]:
        """Every tensor as we hold it: tied ones once, experts apart, and matrices as [outputs, inputs]."""
        shapes: dict[str, tuple[int, ...]] = {}
        for name, tensor in self.saved.items():
            module, _, last = name.rpartition(".")
            if module in self.mixtures and (each := expert_shapes(self.mixtures[module], last)):
                experts = range(len(tensor))[:most_experts]
                shapes |= {f"{module}.{n}.{part}": shape for n in experts for part, shape in each.items()}
            elif self.tied[name][0] == name:
                shapes[name] = tuple(tensor.shape)[:: -1 if library.is_transposed(self.module(module)) else 1]
        return shapes

    def _set(self, name: str, tensor: Tensor) -> None:
        """Not by setattr, which demands a Parameter, and that would cut a tensor off from its gradient."""
        module, last = self.module(module_of(name)), name.rpartition(".")[2]
        (module._buffers if last in module._buffers else module._parameters)[last] = tensor

    def _as_held(self, name: str, tensor: Tensor) -> Tensor:
        if name in self.saved and not self.saved[name].is_floating_point():
            return tensor.to(self.saved[name].dtype)
        return tensor.t() if library.is_transposed(self.module(module_of(name))) else tensor

    @contextmanager
    def holding(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        """`weights` are by TensorSpec.name."""
        plain = {
            name: tensor for name, tensor in weights.items() if name in self.saved or self.expert_of(name)
        }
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

    def lists(self) -> list[str]:
        return [name for name, module in self.model.named_modules() if isinstance(module, nn.ModuleList)]
