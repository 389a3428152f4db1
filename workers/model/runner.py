"""Takes windows of tokens through a model in float32, holding one block's weights at a time."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache, partial
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor, nn

from cluster.blobs import Blob
from cluster.errors import InputError
from cluster.outputs import Context
from cluster.parallel import read_ahead
from quantfleet_kernels import activations
from quantfleet_kernels.metrics import logit_gradient
from workers.containers.base import Cached
from workers.model.attention import through_a_cache
from workers.model.network import Network
from workers.model.skeleton import Skeleton
from workers.model.specs import module_of
from workers.model.states import State, first_state, floats_in, pack_tensors, unpack_tensors, with_gradients
from workers.model.streaming import Streamer
from workers.weights import WeightReader, Weights

Watcher = Callable[[str, tuple[Tensor, ...]], None]  # Is given a module's name and arguments.
_shared_skeleton = lru_cache(maxsize=2)(Skeleton)
_DYNAMIC = {
    "fp8": activations.round_to_fp8,
    "fp8 groups": activations.round_to_fp8_groups,
    "int8": activations.round_to_int8,
}


class _SeenEnough(Exception):
    pass


def _round_input(kind: str, scale: float, _: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    return _DYNAMIC[kind](inputs[0]) if kind in _DYNAMIC else activations.round_to_nvfp4(inputs[0], scale)


def _round_cache(scales: list[float], _: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    return activations.round_to_fp8_cache(key, scales[0]), activations.round_to_fp8_cache(value, scales[1])


def _watch_cache(
    watch: Watcher, name: str, query: Tensor, key: Tensor, value: Tensor
) -> tuple[Tensor, Tensor]:
    for kind, heads in (("queries", query), ("keys", key), ("values", value)):
        watch(f"{name}.{kind}", (heads.transpose(1, 2).flatten(2),))
    return key, value


class BlockRunner(Streamer):
    """Windows run singly, so sharding cannot change a result."""

    def __init__(self, network: Network, weights: Weights, context: Context, device: torch.device) -> None:
        self._weights, self._blobs, self.device = WeightReader(weights, context), context.blobs, device
        self._by_block: dict[int | None, list[str]] = defaultdict(list)
        for name, weight in weights.tensors.items():
            self._by_block[weight.block].append(name)
        around = self._read(name for name in self._by_block[None] if not network.is_read_by_rows(name))
        super().__init__(_shared_skeleton(network.config, network.rope_divisors, device), network, around)
        self.module = self.skeleton.module

    def _read(self, names: Iterable[str]) -> dict[str, Tensor]:
        return {name: self._weights.whole(name, self.device) for name in names}

    def load(self, blob: Blob) -> Any:
        return unpack_tensors(self._blobs.get(blob), self.device)

    def store(self, tensors: Any, *, halved: bool = False) -> Blob:
        return self._blobs.put(pack_tensors(tensors, halved=halved))

    def start(self, windows: np.ndarray) -> list[State]:
        ids = torch.tensor(windows, device=self.device).long()
        rows = {table: self._weights.rows(f"{table}.weight", ids) for table in self.network.tables}
        return [
            first_state(tokens, {table: each[number].clone() for table, each in rows.items()})
            for number, tokens in enumerate(ids)
        ]

    def read_blocks(self, blocks: Iterable[int]) -> dict[str, Tensor]:
        return self._read(name for block in blocks for name in self._by_block[block])

    def blocks(self, blocks: Sequence[int]) -> Iterator[int]:
        """Hold the weights of each block in turn, reading the next one's meanwhile."""
        loads = (self.read_blocks([block]) for block in blocks)
        for block, weights in zip(blocks, read_ahead(loads), strict=True):
            with self.skeleton.holding(weights), ExitStack() as hooks:
                for name in weights:
                    if (weight := self._weights.tensors[name]).activations:
                        hook = partial(_round_input, weight.activations, self._weights.input_scale(name))
                        hooks.enter_context(self.module(weight.module).register_forward_pre_hook(hook))
                    if weight.scales_cache:
                        scales = [self._weights.cache_scale(name, of) for of in get_args(Cached)]
                        attention = self.module(module_of(weight.module))
                        hooks.enter_context(through_a_cache(attention, partial(_round_cache, scales)))
                yield block
            weights.clear()

    def step(self, number: int, state: State) -> State:
        leaving = super().step(number, state)
        # A variant's fault is for its gates to report.
        if self._weights.is_source and not floats_in(leaving["result"])[0].isfinite().all():
            raise InputError(f"Block {number} gives values that are not finite. The weights are damaged.")
        return leaving

    def step_back(self, block: int, state: State, gradient: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """From the gradient after a block to that before it. The last block ends at the head's inputs."""
        with torch.enable_grad():
            leaving = self.step(block, entering := with_gradients(state))
            is_last = block == self.network.block_count - 1
            ends = [self.head_inputs(leaving)] if is_last else floats_in(leaving)
            total = sum((end * at_end).sum() for end, at_end in zip(ends, gradient, strict=True))
        return torch.autograd.grad(torch.as_tensor(total), floats_in(entering), materialize_grads=True)

    def gradients_at(
        self, modules: Collection[str], block: int, state: State, seed: int
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Noise at the block's output, and the gradient that it gives at each module's output."""
        outputs: dict[str, Tensor] = {}
        with torch.enable_grad(), ExitStack() as hooks:
            for name in modules:
                keep = partial(lambda name, _, __, output: outputs.update({name: output}), name)
                hooks.enter_context(self.module(name).register_forward_hook(keep))
            end = floats_in(self.step(block, with_gradients(state))["result"])[0]
        reached = {name: output for name, output in outputs.items() if output.requires_grad}
        noise = torch.randn(end.shape, generator=torch.Generator().manual_seed(seed)).to(end)
        found = torch.autograd.grad(end, list(reached.values()), noise, allow_unused=True) if reached else ()
        by_name = zip(reached, found, strict=True)
        return noise.flatten(0, -2), {name: each.flatten(0, -2) for name, each in by_name if each is not None}

    def head_rows(self) -> Iterator[tuple[int, Tensor]]:
        """Runs of the head's rows, each with the token that it starts at, so that logits are never whole."""
        own = f"{self.network.head}.weight"  # Some GGUF files of tied models have a head of their own.
        start, name = 0, own if own in self._by_block[None] else self.network.head_weight
        for rows in self._weights.pieces(name, self.device):
            yield start, rows
            start += len(rows)

    def logit_slices(self, hidden: Tensor, most_rows: int = 2**30) -> Iterator[Tensor]:
        for start, rows in read_ahead(self.head_rows()):
            for at in range(0, len(rows), most_rows):
                yield self.logits(hidden @ rows[at : at + most_rows].T, start + at)

    def product_gradient(self, products: Tensor, start: int, labels: Tensor, log_totals: Tensor) -> Tensor:
        """The gradient of the labels' loss at the head's products, back through whatever follows them."""
        with torch.enable_grad():
            logits = self.logits(products.requires_grad_(), start)
        at_logits = logit_gradient(logits.detach(), start, labels, log_totals)
        return torch.autograd.grad(logits, products, at_logits)[0]

    @contextmanager
    def watching(self, modules: Iterable[str], watch: Watcher) -> Iterator[None]:
        with ExitStack() as hooks:
            for name in modules:
                hook = partial(lambda name, _, arguments: watch(name, arguments), name)
                hooks.enter_context(self.module(name).register_forward_pre_hook(hook))
            yield

    @contextmanager
    def watching_caches(self, block: int, watch: Watcher) -> Iterator[None]:
        """`watch` is given an attention's name with `.queries`, `.keys` or `.values`, and all their heads."""
        with ExitStack() as hooks:
            for name, module in self._blocks[block].named_modules(prefix=f"{self.network.blocks}.{block}"):
                hooks.enter_context(through_a_cache(module, partial(_watch_cache, watch, name)))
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
