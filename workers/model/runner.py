"""Takes windows of tokens through a model in float32, holding one block's weights at a time."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cluster.errors import InputError
from cluster.parallel import read_ahead
from quantfleet_kernels.activations import round_to_fp8, round_to_nvfp4
from quantfleet_kernels.sensitivity import logit_gradient
from workers.model.network import Network
from workers.model.skeleton import Skeleton
from workers.model.states import State, floats_in, with_gradients
from workers.model.streaming import Streamer
from workers.weights import WeightReader


def skeleton_on(network: Network, device: torch.device) -> Skeleton:
    skeleton = Skeleton(network.config, network.rope_divisors)
    skeleton.model._apply(lambda tensor: tensor if tensor.is_meta else tensor.to(device))
    return skeleton


@lru_cache(maxsize=2)
def _shared_streamer(network: Network, device: torch.device) -> Streamer:
    return Streamer(skeleton_on(network, device), network)


class _SeenEnough(Exception):
    pass


class Runner:
    """Windows run singly, so sharding cannot change a result."""

    def __init__(self, network: Network, weights: WeightReader, device: torch.device) -> None:
        self.network, self._weights, self.device = network, weights, device
        self._streamer = _shared_streamer(network, device)
        self.module = self._streamer.skeleton.module
        self._by_block: dict[int | None, list[str]] = defaultdict(list)
        for name, weight in weights.tensors.items():
            self._by_block[weight.block].append(name)
        self._around = self._read(name for name in self._by_block[None] if not network.is_read_by_rows(name))

    def _read(self, names: Iterable[str]) -> dict[str, Tensor]:
        return {name: torch.from_numpy(self._weights.whole(name)).to(self.device) for name in names}

    def _around_the_blocks(self, run: Callable[..., Any], *arguments: Any) -> Any:
        with self._streamer.skeleton.holding(self._around):
            return run(*arguments)

    def start(self, windows: np.ndarray) -> list[State]:
        rows = {table: self._weights.rows(f"{table}.weight", windows) for table in self.network.tables}
        on_device = partial(torch.tensor, device=self.device)
        return [
            State(
                tokens=on_device(tokens[None], dtype=torch.long),
                rows={table: on_device(each[number]) for table, each in rows.items()},
                result=None,
                shared={},
            )
            for number, tokens in enumerate(windows)
        ]

    def blocks(self, blocks: Sequence[int]) -> Iterator[int]:
        """Hold the weights of each block in turn, reading the next one's meanwhile."""
        loads = (self._read(self._by_block[block]) for block in blocks)
        for block, weights in zip(blocks, read_ahead(loads), strict=True):
            with ExitStack() as stack:
                stack.callback(weights.clear)
                stack.enter_context(self._streamer.skeleton.holding(weights))
                for name in weights:
                    if (weight := self._weights.tensors[name]).activations:
                        hook = partial(_round_input, weight.activations, self._weights.input_scale(name))
                        stack.enter_context(self.module(weight.module).register_forward_pre_hook(hook))
                yield block

    def step(self, block: int, state: State) -> State:
        """Pass one window through the block that is being held."""
        leaving: State = self._around_the_blocks(self._streamer.step, block, state)
        # A variant's fault is for its gates to report.
        if self._weights.is_source and not floats_in(leaving["result"])[0].isfinite().all():
            raise InputError(
                f"Block {block} gives values that are not finite. The model's weights are damaged."
            )
        return leaving

    def step_back(self, block: int, state: State, gradient: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """From the gradient after the block that is being held to that before it. The last ends at the head."""
        with torch.enable_grad():
            leaving = self.step(block, entering := with_gradients(state))
            ends = (
                [self.head_inputs(leaving)] if block == self.network.block_count - 1 else floats_in(leaving)
            )
        pairs = [pair for pair in zip(ends, gradient, strict=True) if pair[0].requires_grad]
        outputs, at_outputs = zip(*pairs, strict=True)
        return torch.autograd.grad(outputs, floats_in(entering), at_outputs, materialize_grads=True)

    def head_inputs(self, state: State) -> Tensor:
        return self._around_the_blocks(self._streamer.head_inputs, state)

    def head_rows(self) -> Iterator[tuple[int, Tensor]]:
        """Runs of the head's rows, each with the token that it starts at, so that logits are never whole."""
        own = f"{self.network.head}.weight"  # Some GGUF files of tied models have a head of their own.
        start, name = 0, own if own in self._by_block[None] else self.network.head_weight
        for rows in self._weights.pieces(name):
            yield start, torch.tensor(rows, device=self.device)
            start += len(rows)

    def logits(self, products: Tensor, start: int) -> Tensor:
        """products: [positions, rows], the head's inputs times its rows from `start` on."""
        return self._around_the_blocks(self._streamer.logits, products, start)

    def product_gradient(self, products: Tensor, start: int, labels: Tensor, log_totals: Tensor) -> Tensor:
        """The gradient of the labels' loss at the head's products, back through whatever follows them."""
        with torch.enable_grad():
            logits = self.logits(products.requires_grad_(), start)
        at_logits = logit_gradient(logits.detach(), start, labels, log_totals)
        return torch.autograd.grad(logits, products, at_logits)[0]

    def all_logits(self, hidden: Tensor) -> Tensor:
        return torch.cat([self.logits(hidden @ rows.T, start) for start, rows in self.head_rows()], dim=1)

    def mixtures(self, block: int) -> list[str]:
        mixtures = self._streamer.skeleton.mixtures
        return [name for name in mixtures if self.network.block_of(name) == block]

    @contextmanager
    def watching(
        self, modules: Iterable[str], watch: Callable[[str, tuple[Tensor, ...]], None]
    ) -> Iterator[None]:
        """`watch` is given a module's name and arguments, before each call of it."""
        with ExitStack() as hooks:
            for name in modules:
                hook = partial(lambda name, _, arguments: watch(name, arguments), name)
                hooks.enter_context(self.module(name).register_forward_pre_hook(hook))
            yield

    def inputs_of(self, modules: Collection[str], run: Callable[[], object]) -> dict[str, Tensor]:
        """What each module reads during `run`, which goes no further than it must."""
        seen = {}

        def keep(name: str, arguments: tuple[Tensor, ...]) -> None:
            seen[name] = arguments[0].flatten(0, -2)
            if len(seen) == len(modules):
                raise _SeenEnough

        with self.watching(modules, keep), suppress(_SeenEnough):
            run()
        return seen


def _round_input(kind: str, scale: float, _: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    return round_to_fp8(inputs[0]) if kind == "fp8" else round_to_nvfp4(inputs[0], scale)
