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
from workers.model.states import State, first_state


class _Done(Exception):
    """Ends a forward pass early, with what it was run for."""


@contextmanager
def _replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    module.forward = forward
    try:
        yield
    finally:
        del module.forward


def _by_position(_: nn.Module, ids: tuple[Tensor, ...]) -> Tensor:
    """A table holds only this window's rows, in the window's order."""
    return torch.arange(ids[0].numel(), device=ids[0].device).view_as(ids[0])


def _written(before: Mapping[Any, Any], after: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in after.items() if before.get(key) is not value}


class Streamer:
    """Holds `around`: the weights outside the blocks, apart from the embeddings and the head."""

    def __init__(self, skeleton: Skeleton, network: Network, around: Mapping[str, Tensor]) -> None:
        self.skeleton, self.network, self._around = skeleton, network, around
        self._blocks, self._head = list(skeleton.module(network.blocks)), skeleton.module(network.head)

    def _skip(self, result: Any, *arguments: Any, **named: Any) -> Any:
        if result is not None:
            return result
        # Only its shape matters, so the block's input will do.
        hidden, length = (*arguments, *named.values())[0], self.network.result_length
        return hidden if length is None else (hidden, *[None] * (length - 1))

    def _forward(self, state: State, skipped: int, module: nn.Module, forward: Callable[..., Any]) -> Any:
        """Run the model with its first blocks skipped, and with `forward` in the place of `module`'s."""
        tokens, weights = state["tokens"], dict(self._around)
        # The model may change a result in place, so the last block that is skipped gets a copy of its own.
        earlier, last = (tree_map_only(Tensor, Tensor.clone, state["result"]) for _ in range(2))
        with ExitStack() as stack:
            for name in self.network.tables:
                table = self.skeleton.module(name)
                unused = torch.zeros(1, device=tokens.device).expand(tokens.numel(), table.embedding_dim)
                weights[f"{name}.weight"], table.padding_idx = state["rows"].get(name, unused), None
                stack.enter_context(table.register_forward_pre_hook(_by_position))
            for number, block in enumerate(self._blocks[:skipped], 1):
                skip = partial(self._skip, last if number == skipped else earlier)
                stack.enter_context(_replaced(block, skip))
            stack.enter_context(_replaced(module, forward))
            stack.enter_context(self.skeleton.holding(weights))
            try:
                return self.skeleton.model(input_ids=tokens, use_cache=False)
            except _Done as done:
                return done.args[0]

    def step(self, number: int, state: State) -> State:
        """Take one window through one block."""
        block = self._blocks[number]

        def run(*arguments: Any, **named: Any) -> None:
            everything = {str(place): each for place, each in enumerate(arguments)} | named
            dicts = {key: each for key, each in everything.items() if isinstance(each, MutableMapping)}
            before = {key: dict(each) for key, each in dicts.items()}
            for key in dicts.keys() & state["shared"].keys():
                dicts[key].update(state["shared"][key])
            result = type(block).forward(block, *arguments, **named)
            shared = state["shared"] | {key: _written(before[key], each) for key, each in dicts.items()}
            rows = state["rows"] if self.network.rereads_tables else {}
            raise _Done(State(tokens=state["tokens"], rows=rows, result=result, shared=shared))

        return self._forward(state, number, block, run)

    def head_inputs(self, state: State) -> Tensor:
        """From what left the last block to what the head multiplies, as [tokens, width]."""

        def keep(hidden: Tensor) -> None:
            raise _Done(hidden.flatten(0, -2))

        return self._forward(state, len(self._blocks), self._head, keep)

    def logits(self, products: Tensor, start: int) -> Tensor:
        """Apply what follows the head's matrix: a bias, a scale, a soft cap.

        products: [positions, rows], the head's inputs times its rows from `start` on.
        """

        def give(_: Tensor) -> Tensor:
            bias = self._head.bias
            return products[None] + (0 if bias is None else bias[start : start + products.shape[1]])

        state = first_state(products.new_zeros(2, dtype=torch.long), {})
        return self._forward(state, len(self._blocks), self._head, give).logits[0]
