"""Learns how a model is put together by watching it run on stand-in weights, and proves that it streams."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from workers.model.network import Network
from workers.model.skeleton import Skeleton
from workers.model.specs import module_of
from workers.model.stand_ins import StandIns
from workers.model.states import State, floats_in, pack_tensors, unpack_tensors
from workers.model.streaming import Streamer

# Two windows that differ only in their last token.
_WINDOWS = torch.tensor([[[11, 5, 23, 17, 7]], [[11, 5, 23, 17, 29]]])


def agree(ours: Tensor, theirs: Tensor) -> bool:
    return ours.shape == theirs.shape and bool((ours - theirs).abs().max() <= 1e-5 * theirs.abs().max())


class Rehearsal:
    def __init__(self, skeleton: Skeleton) -> None:
        self.skeleton, self.stand_ins = skeleton, StandIns(skeleton)
        self.calls: list[tuple[str, Any, Any]] = []  # Each module's name, arguments and result, as it ends.
        with ExitStack() as hooks:
            for name, module in skeleton.model.named_modules():
                note = partial(lambda name, _, *call: self.calls.append((name, *call)), name)
                hooks.enter_context(module.register_forward_hook(note))
            self.logits = self.run_whole()
        self.used, self.inputs = dict(self.stand_ins.used), dict(self.stand_ins.inputs)
        self._token_tables = [name for name, ids in self.stand_ins.indices.items() if ids.equal(_WINDOWS[0])]
        if not self.logits.isfinite().all():
            raise ValueError("it gives no finite logits on the weights that it is checked with")
        if not agree(self.run_whole(window=1)[:-1], self.logits[:-1]):
            raise ValueError("it is not a causal language model: tokens see those that follow")

    def streamed(self, config_json: str, rope_divisors: tuple[float, ...]) -> Network:
        """How to run the model a block at a time. Raises unless that gives the logits of the whole."""
        outline = self._outline(config_json, rope_divisors)
        for rereads_tables in (False, True):
            self.network = outline.model_copy(update={"rereads_tables": rereads_tables})
            if self._streams():
                return self.network
        raise ValueError("that gives other logits than running it whole")

    @contextmanager
    def _running(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        with torch.no_grad(), self.skeleton.holding(weights), self.stand_ins:
            yield

    def run_whole(self, changed: Mapping[str, Tensor] | None = None, window: int = 0) -> Tensor:
        with self._running({**self.stand_ins.weights, **(changed or {})}):
            return self.skeleton.model(input_ids=_WINDOWS[window], use_cache=False).logits[0]

    def _outline(self, config_json: str, rope_divisors: tuple[float, ...]) -> Network:
        skeleton, sizes = self.skeleton, {name: self.stand_ins.weights[name].numel() for name in self.used}
        blocks = max(
            skeleton.lists(),
            key=lambda each: sum(n for name, n in sizes.items() if name.startswith(f"{each}.")),
        )
        count = len(skeleton.module(blocks))
        ran = [(name, result) for name, _, result in self.calls if module_of(name) == blocks]
        if [name for name, _ in ran] != [f"{blocks}.{number}" for number in range(count)]:
            raise ValueError("it does not run each of its blocks once and in order")
        if any(
            len({name.removeprefix(f"{blocks}.").split(".")[0] for name in skeleton.tied.get(each, ())}) > 1
            for each in self.used
            if each.startswith(f"{blocks}.")
        ):
            raise ValueError("its blocks share weights")
        names = {module: name for name, module in skeleton.model.named_modules()}
        embeddings, head = skeleton.model.get_input_embeddings(), skeleton.model.get_output_embeddings()
        tables = [module_of(name) for name in self._token_tables if not name.startswith(f"{blocks}.")]
        if names.get(embeddings) not in tables or not isinstance(head, nn.Linear):
            raise ValueError("its embeddings are not a plain table, or its head is not a plain matrix")
        return Network(
            config=config_json,
            rope_divisors=rope_divisors,
            blocks=blocks,
            block_count=count,
            result_length=None if isinstance(last := ran[-1][1], Tensor) else len(last),
            tables=tuple(dict.fromkeys([names[embeddings], *tables])),
            rereads_tables=False,
            head=names[head],
            head_weight=skeleton.tied[f"{names[head]}.weight"][0],
        )

    def _holding_only(self, block: int | None, *, experts: bool = True) -> Any:
        """As a task would: one block, and what text uses around the blocks."""
        names = (name for name in self.stand_ins.weights if experts or not self.skeleton.expert_of(name))
        held = (
            n for n in names if self.network.block_of(n) == block and (block is not None or n in self.used)
        )
        return {name: self.stand_ins.weights[name] for name in held}

    def _step(self, block: int, state: State, *, experts: bool = True) -> State:
        with self._running(self._around | self._holding_only(block, experts=experts)):
            leaving = Streamer(self.skeleton, self.network).step(block, state)
        return unpack_tensors(pack_tensors(leaving), torch.device("cpu"))

    def _streams(self) -> bool:
        """Two windows take turns, so that anything that a block leaves behind in the model shows."""
        network, weights = self.network, self.stand_ins.weights
        self._around = {
            n: each for n, each in self._holding_only(None).items() if not network.is_read_by_rows(n)
        }
        states = [
            State(
                tokens=ids,
                rows={n: weights[f"{n}.weight"][ids[0]] for n in network.tables},
                result=None,
                shared={},
            )
            for ids in _WINDOWS
        ]
        self._entering = []
        for block in range(network.block_count):
            self._entering.append(states[0])
            states = [self._step(block, state) for state in states]
        streamer = Streamer(self.skeleton, network)
        with self._running(self._around):
            products = torch.nn.functional.linear(
                streamer.head_inputs(states[0]), weights[network.head_weight]
            )
            half = products.shape[1] // 2
            halves = streamer.logits(products[:, :half], 0), streamer.logits(products[:, half:], half)
        return agree(torch.cat(halves, dim=1), self.logits)

    def state_width(self) -> int:
        """The most numbers that a token carries between two blocks."""
        sizes = (sum(each.numel() for each in floats_in(state)) for state in self._entering)
        return math.ceil(max(sizes) / _WINDOWS.shape[-1])

    def blocks_that_read_experts(self) -> frozenset[int]:
        """Those with a matrix whose input comes from the block's own experts."""
        found = set()
        for block in {self.network.block_of(name) for name in self.skeleton.mixtures} - {None}:
            assert block is not None
            seen = []
            for experts in (True, False):
                self.stand_ins.inputs.clear()
                self._step(block, self._entering[block], experts=experts)
                seen.append(dict(self.stand_ins.inputs))
            found |= {block} if seen[1].items() - seen[0].items() else set()
        return frozenset(found)
