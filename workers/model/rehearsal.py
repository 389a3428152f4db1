"""Learns how a model is put together by watching it run on stand-in weights, and proves that it streams."""

from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from workers.model.attention import through_a_cache
from workers.model.network import Network
from workers.model.skeleton import Skeleton
from workers.model.specs import module_of
from workers.model.stand_ins import StandIns
from workers.model.states import State, first_state, floats_in, pack_tensors, unpack_tensors
from workers.model.streaming import Streamer

_WINDOWS = torch.tensor([[11, 5, 23, 17, 7], [11, 5, 23, 17, 29]])  # They differ only in their last token.


def agree(ours: Tensor, theirs: Tensor) -> bool:
    return ours.shape == theirs.shape and bool((ours - theirs).abs().max() <= 1e-5 * theirs.abs().max())


class Rehearsal:
    """A run of the whole model. Raises ValueError if it is no causal language model."""

    def __init__(self, skeleton: Skeleton) -> None:
        self.skeleton, self.stand_ins = skeleton, StandIns(skeleton)
        self.results: list[tuple[str, Any]] = []  # Each module's name and result, as it ends.
        self.attentions: set[str] = set()
        with ExitStack() as hooks:
            for name, module in skeleton.model.named_modules():
                note = partial(lambda name, _, __, result: self.results.append((name, result)), name)
                hooks.enter_context(module.register_forward_hook(note))
                hooks.enter_context(through_a_cache(module, partial(self._note_attention, name)))
            self.logits = self.run_whole({})
        self.used, self.inputs = dict(self.stand_ins.used), dict(self.stand_ins.inputs)
        looked_up = self.stand_ins.indices.items()
        self._tables = [module_of(name) for name, ids in looked_up if ids.equal(_WINDOWS[:1])]
        if not agree(self.run_whole({}, window=1)[:-1], self.logits[:-1]):
            raise ValueError("in a trial, its logits were not finite, or depended on later tokens")

    def _note_attention(self, name: str, _: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        self.attentions.add(name)
        return key, value

    def run_whole(self, changed: dict[str, Tensor], window: int = 0) -> Tensor:
        with self.stand_ins.running(self.stand_ins.weights | changed):
            return self.skeleton.model(input_ids=_WINDOWS[None, window], use_cache=False).logits[0]

    def _weights_used_in(self, module: str) -> int:
        return sum(self.stand_ins.weights[n].numel() for n in self.used if n.startswith(f"{module}."))

    def outline(self, config_json: str, rope_divisors: tuple[float, ...]) -> Network:
        """The blocks are the list of modules in which text uses the most weights."""
        model = self.skeleton.model
        names = {module: name for name, module in model.named_modules()}
        lists = (name for module, name in names.items() if isinstance(module, nn.ModuleList))
        blocks = max(lists, key=self._weights_used_in)
        ran = [(name, result) for name, result in self.results if module_of(name) == blocks]
        if [name for name, _ in ran] != [names[block] for block in model.get_submodule(blocks)]:
            raise ValueError("it does not run each of its blocks once and in order")
        embeddings, head = names.get(model.get_input_embeddings()), model.get_output_embeddings()
        tables = [name for name in self._tables if not name.startswith(f"{blocks}.")]
        if embeddings not in tables or not isinstance(head, nn.Linear):
            raise ValueError("its embeddings are not a plain table, or its head is not a plain matrix")
        network = Network(
            config=config_json,
            rope_divisors=rope_divisors,
            blocks=blocks,
            block_count=len(ran),
            result_length=None if isinstance(last := ran[-1][1], Tensor) else len(last),
            tables=tuple(dict.fromkeys([embeddings, *tables])),
            head=names[head],
            head_weight=self.skeleton.tied[f"{names[head]}.weight"][0],
        )
        if any(len(set(map(network.block_of, tied))) > 1 for tied in self.skeleton.tied.values()):
            raise ValueError("its blocks share weights")
        return network


class StreamedRehearsal:
    """The same run a block at a time, holding only what a task would."""

    def __init__(self, whole: Rehearsal, network: Network) -> None:
        self.network, self._stand_ins, weights = network, whole.stand_ins, whole.stand_ins.weights
        self._by_block: dict[int | None, list[str]] = defaultdict(list)
        for name in weights:
            self._by_block[network.block_of(name)].append(name)
        around = (name for name in self._by_block[None] if name in whole.used)
        held = {name: weights[name] for name in around if not network.is_read_by_rows(name)}
        self._streamer = streamer = Streamer(whole.skeleton, network, held)
        # Two windows take turns, so that anything that a block leaves behind in the model shows.
        tables = {name: weights[f"{name}.weight"] for name in network.tables}
        states = [first_state(ids, {name: each[ids] for name, each in tables.items()}) for ids in _WINDOWS]
        self._entering = []
        for block in range(network.block_count):
            self._entering.append(states[0])
            states = [self._step(block, state) for state in states]
        with self._stand_ins.running({}):
            products = nn.functional.linear(streamer.head_inputs(states[0]), weights[network.head_weight])
            halves = streamer.logits(products[:, :32], 0), streamer.logits(products[:, 32:], 32)
        self.is_exact = agree(torch.cat(halves, dim=1), whole.logits)

    def _step(self, block: int, state: State, *, experts: bool = True) -> State:
        names = (n for n in self._by_block[block] if experts or not self._streamer.skeleton.expert_of(n))
        self._stand_ins.inputs.clear()
        with self._stand_ins.running({name: self._stand_ins.weights[name] for name in names}):
            return unpack_tensors(pack_tensors(self._streamer.step(block, state)), torch.device("cpu"))

    def state_width(self) -> int:
        """The most numbers that a token carries between two blocks."""
        return max(sum(map(Tensor.numel, floats_in(state))) for state in self._entering) // _WINDOWS.shape[1]

    def reads_experts(self, block: int) -> bool:
        """Whether a block has a matrix whose input comes from the block's own experts."""
        self._step(block, self._entering[block])
        with_experts = dict(self._stand_ins.inputs)
        self._step(block, self._entering[block], experts=False)
        return not self._stand_ins.inputs.items() <= with_experts.items()
