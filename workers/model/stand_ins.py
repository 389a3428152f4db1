"""Runs a model of any size on a few tokens in moments, with made-up weights, and notes what it does."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear
from torch.overrides import TorchFunctionMode

from workers.model.skeleton import Skeleton

_RANK = 8
_SPREAD = 2**-4
_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)


def _to_first_expert(loop: Any, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """One expert stands for all. Its share shows what the router chose, so that a change there is seen."""
    tokens, chosen, shares, *_ = arguments
    return tokens, torch.zeros_like(chosen[:, :1]), shares[:, :1] + chosen[:, :1] / 1024


class StandIns(TorchFunctionMode):
    """While this is entered, a product with one of its matrices is a cheap one of low rank.

    Every tensor is a view of one short random buffer, each row starting one number after the last.
    """

    def __init__(self, skeleton: Skeleton) -> None:
        super().__init__()
        shapes, random = skeleton.shapes, torch.Generator().manual_seed(0)
        length = len(shapes) + max(map(sum, shapes.values())) + 1
        # Norms are few-bit numbers near one, so that scaling them by a power of two loses nothing.
        vectors = torch.randint(8, 24, (length,), generator=random) / 16
        self._matrices = torch.randn(length, generator=random) * _SPREAD
        self._skeleton, self._names = skeleton, list(shapes)  # By where each starts.
        self.weights = {
            name: (self._matrices if shape[1:] else vectors).as_strided(shape, [1] * len(shape), start)
            for start, (name, shape) in enumerate(shapes.items())
        }
        self._buffers = {buffer.untyped_storage().data_ptr() for buffer in (vectors, self._matrices)}
        for module in skeleton.model.modules():
            if isinstance(getattr(module, "chunk_size", None), int):
                module.chunk_size = min(module.chunk_size, 8)  # Mamba pads the few tokens to a whole chunk.
        for mixture in skeleton.mixtures.values():
            mixture.loop.register_forward_pre_hook(_to_first_expert)
        self.used: dict[str, None] = {}  # In the order of first use.
        self.inputs: dict[str, int] = {}  # A checksum of what each matrix multiplied last.
        self.indices: dict[str, Tensor] = {}  # What was looked up in each table.
        # By name: what a matrix's columns are multiplied by, and what its rows are divided by.
        self.column_scales: dict[str, Tensor] = {}
        self.row_scales: dict[str, Tensor] = {}

    @contextmanager
    def running(self, weights: dict[str, Tensor]) -> Iterator[None]:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # For work this small, threads cost more than they give.
        try:
            with torch.no_grad(), self._skeleton.holding(weights), self:
                yield
        finally:
            torch.set_num_threads(threads)

    def _name(self, value: Any) -> str | None:
        if isinstance(value, Tensor) and value.untyped_storage().data_ptr() in self._buffers:
            start = int(value.storage_offset())
            name = self._names[start] if start < len(self._names) else None
            return name if name and value.numel() == self.weights[name].numel() else None
        return None

    def _product(self, name: str, inputs: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
        self.inputs[name] = checksum(inputs)
        rank = min(_RANK, *matrix.shape)
        narrow = (inputs * self.column_scales.get(name, 1)) @ matrix[:rank].contiguous().T
        outputs = narrow @ matrix.T[:rank].contiguous() / (_SPREAD**2 * (rank * matrix.shape[1]) ** 0.5)
        return (outputs if bias is None else outputs + bias) / self.row_scales.get(name, 1)

    def __torch_function__(self, function: Any, _: Any, arguments: Any = (), named: Any = None) -> Any:
        named = named or {}
        values = (*arguments, *named.values())
        names = list(map(self._name, values))
        if not any(names):
            return function(*arguments, **named)
        if function is embedding and names[1]:
            self.indices[names[1]] = values[0]
        if function is linear and names[1]:
            result = self._product(names[1], *values)
        elif function in _PRODUCTS and names[1] and values[1].ndim == 2:
            result = self._product(names[1], values[0], values[1].T)
        elif function is torch.addmm and names[2]:
            result = self._product(names[2], values[1], values[2].T, values[0])
        else:  # Rows that overlap cannot be viewed in another shape.
            result = (Tensor.reshape if function is Tensor.view else function)(*arguments, **named)
        if isinstance(result, Tensor | tuple) and not isinstance(result, torch.Size):
            self.used |= dict.fromkeys(filter(None, names))
        return result


def checksum(tensor: Tensor) -> int:
    return hash(tensor.contiguous().numpy().tobytes())
