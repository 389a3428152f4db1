"""Runs transformers' own layers in float32, one block at a time."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from cluster.errors import InputError
from cluster.parallel import read_ahead
from workers.architectures.base import Architecture, Role, TensorSpec, input_groups
from workers.weights import WeightReader

# Called with the matrices that share an input, and that input as [tokens, columns].
InputWatcher = Callable[[list[TensorSpec], Tensor], None]


def empty_model(architecture: Architecture) -> Any:
    """The causal language model, with no weights."""
    transformers.logging.set_verbosity_error()
    config = transformers.AutoConfig.for_model(
        **architecture.model_dump(), bos_token_id=None, eos_token_id=None
    )
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")
    if name := architecture.rotary_module:
        setattr(model.base_model, name, type(getattr(model.base_model, name))(config))
    return model.eval().requires_grad_(False)


_shared_empty_model = functools.lru_cache(maxsize=2)(empty_model)


def set_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    for name, tensor in weights.items():
        module, _, parameter = name.rpartition(".")
        setattr(model.get_submodule(module), parameter, nn.Parameter(tensor, requires_grad=False))


class _SeenEnough(Exception):
    pass


class BlockRunner:
    """Hidden states are [windows, tokens, width]. Windows run singly, so sharding cannot change a result."""

    def __init__(self, architecture: Architecture, weights: WeightReader, device: torch.device) -> None:
        self._architecture, self._weights, self._device = architecture, weights, device
        self._model = _shared_empty_model(architecture).base_model

    def _read(self, specs: list[TensorSpec]) -> dict[str, Tensor]:
        return {spec.name: torch.from_numpy(self._weights.whole(spec)).to(self._device) for spec in specs}

    @contextmanager
    def _holding(self, weights: dict[str, Tensor]) -> Iterator[None]:
        set_weights(self._model, weights)
        try:
            yield
        finally:
            set_weights(self._model, {name: tensor.to("meta") for name, tensor in weights.items()})
            weights.clear()

    def embed(self, tokens: np.ndarray) -> Tensor:
        positions = np.arange(tokens.shape[1])
        hidden = np.zeros((*tokens.shape, self._architecture.width), np.float32)
        for spec in self._architecture.input_tensors():
            hidden += self._weights.rows(spec, tokens if spec.role == Role.EMBEDDING else positions)
        return torch.from_numpy(hidden).to(self._device)

    def blocks(self, blocks: range) -> Iterator[int]:
        """Hold the weights of each block in turn, reading the next one's meanwhile."""
        loads = (self._read(self._architecture.tensors_of_block(block)) for block in blocks)
        for block, weights in zip(blocks, read_ahead(loads), strict=True):
            with self._holding(weights):
                yield block

    def _layer(self, block: int, hidden: Tensor) -> Callable[[Tensor], Tensor]:
        """With no mask, transformers' attention is causal."""
        architecture, arguments = self._architecture, {}
        if architecture.rotary_module:
            positions = torch.arange(hidden.shape[1], device=hidden.device)[None]
            arguments["position_embeddings"] = getattr(self._model, architecture.rotary_module)(
                hidden, positions
            )
        return functools.partial(
            self._model.get_submodule(f"{architecture.blocks_module}.{block}"), **arguments
        )

    @contextmanager
    def watching(self, block: int, watch: InputWatcher) -> Iterator[None]:
        with ExitStack() as hooks:
            for group in input_groups(self._architecture.tensors_of_block(block)):
                module = self._model.get_submodule(group[0].name.removesuffix(".weight"))
                hooks.enter_context(
                    module.register_forward_pre_hook(functools.partial(_show_input, watch, group))
                )
            yield

    def run(self, block: int, hidden: Tensor) -> Tensor:
        """Pass hidden states through the block that is being held."""
        layer = self._layer(block, hidden)
        result = torch.cat([layer(window[None]) for window in hidden])
        if not result.isfinite().all():
            raise InputError(
                f"Block {block} gives values that are not finite. The model's weights are damaged."
            )
        return result

    def inputs_of(self, block: int, window: Tensor, matrices: Sequence[str]) -> dict[str, Tensor]:
        """What the named matrices read from one window. The block runs no further than it must."""
        seen = {}

        def keep(group: list[TensorSpec], inputs: Tensor) -> None:
            if group[0].name in matrices:
                seen[group[0].name] = inputs
            if len(seen) == len(matrices):
                raise _SeenEnough

        with self.watching(block, keep), suppress(_SeenEnough):
            self._layer(block, window[None])(window[None])
        return seen

    def final_norm(self, hidden: Tensor) -> Tensor:
        with self._holding(self._read(self._architecture.final_norm_tensors())):
            return self._model.get_submodule(self._architecture.final_norm_module)(hidden)


def _show_input(
    watch: InputWatcher, group: list[TensorSpec], _: nn.Module, inputs: tuple[Tensor, ...]
) -> None:
    watch(group, inputs[0].flatten(0, -2))
