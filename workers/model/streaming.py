"""Runs one part of a model through the model's own `forward`, so that no mask, scale or cap is rewritten.

Earlier blocks only return what the last of them returned before, and the call ends once the part has run.
"""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from workers.model.network import Network
from workers.model.skeleton import Skeleton
from workers.model.states import State


class Done(Exception):
    """Ends a forward pass early, with what it was run for."""


def until_done(run: Callable[[], object]) -> Any:
    try:
        run()
    except Done as done:
        return done.args[0]
    raise RuntimeError("its forward pass leaves a block or the head out")


@contextmanager
def _replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    module.forward = forward
    try:
        yield
    finally:
        del module.forward


def _by_position(_: nn.Module, ids: tuple[Tensor, ...]) -> Tensor:
    """The table holds only this window's rows, in the window's order."""
    return torch.arange(ids[0].numel(), device=ids[0].device).view_as(ids[0])


class Streamer:
    """The caller puts in the weights of the part that runs, and those around the blocks."""

    def __init__(self, skeleton: Skeleton, network: Network) -> None:
        self.skeleton, self.network = skeleton, network
        self._blocks = list(skeleton.module(network.blocks))
        self._head = skeleton.module(network.head)

    def _looked_up(self, state: State, stack: ExitStack) -> None:
        for name in self.network.tables:
            table, rows = self.skeleton.module(name), state["rows"].get(name)
            if rows is None:  # No later block uses them.
                rows = torch.zeros(
                    state["tokens"].numel(), table.embedding_dim, device=state["tokens"].device
                )
            stack.callback(table._parameters.__setitem__, "weight", table.weight)
            table._parameters["weight"], table.padding_idx = rows, None
            stack.enter_context(table.register_forward_pre_hook(_by_position))

    def _skip(self, result: Any, is_copied: bool, *arguments: Any, **named: Any) -> Any:
        if result is None:  # Only the shape matters.
            hidden, length = (*arguments, *named.values())[0], self.network.result_length
            return hidden if length is None else (hidden, *[None] * (length - 1))
        return tree_map_only(Tensor, Tensor.clone, result) if is_copied else result

    def _forward(self, state: State, skipped: int, module: nn.Module, forward: Callable[..., Any]) -> Any:
        # The model may change a result in place, so the last block gets a copy of its own.
        scratch = tree_map_only(Tensor, Tensor.clone, state["result"])
        with ExitStack() as stack:
            self._looked_up(state, stack)
            for number, block in enumerate(self._blocks[:skipped], 1):
                result = state["result"] if number == skipped else scratch
                stack.enter_context(_replaced(block, partial(self._skip, result, number == skipped)))
            stack.enter_context(_replaced(module, forward))
            return self.skeleton.model(input_ids=state["tokens"], use_cache=False)

    def step(self, number: int, state: State) -> State:
        """Take one window through one block."""
        block = self._blocks[number]

        def run(*arguments: Any, **named: Any) -> None:
            everything = {str(place): each for place, each in enumerate(arguments)} | named
            tables = {key: each for key, each in everything.items() if isinstance(each, MutableMapping)}
            before = {key: dict(table) for key, table in tables.items()}
            for key in tables.keys() & state["shared"].keys():
                tables[key].update(state["shared"][key])
            result = type(block).forward(block, *arguments, **named)
            shared = state["shared"] | {key: _written(before[key], table) for key, table in tables.items()}
            rows = state["rows"] if self.network.rereads_tables else {}
            raise Done(State(tokens=state["tokens"], rows=rows, result=result, shared=shared))

        return until_done(partial(self._forward, state, number, block, run))

    def head_inputs(self, state: State) -> Tensor:
        """From what left the last block to what the head multiplies, as [tokens, width]."""

        def keep(hidden: Tensor) -> None:
            raise Done(hidden.flatten(0, -2))

        return until_done(partial(self._forward, state, len(self._blocks), self._head, keep))

    def logits(self, products: Tensor, start: int) -> Tensor:
        """Apply what follows the head's matrix: a bias, a scale, a soft cap.

        products: [positions, rows], for the head's rows from `start` on.
        """

        def give(_: Tensor) -> Tensor:
            bias = self._head.bias
            return (products.clone() if bias is None else products + bias[start : start + products.shape[1]])[
                None
            ]

        state = State(tokens=products.new_zeros((1, 2), dtype=torch.long), rows={}, result=None, shared={})
        return self._forward(state, len(self._blocks), self._head, give).logits[0]


def _written(before: Mapping[Any, Any], after: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in after.items() if before.get(key) is not value}
