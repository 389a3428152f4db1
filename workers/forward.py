"""Runs transformers' own layers in float32, one block at a time."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from cluster.errors import InputError
from cluster.parallel import read_ahead
from quantfleet_kernels.activations import round_to_fp8, round_to_nvfp4
from workers.architectures.base import Architecture
from workers.architectures.experts import EXPERTS, MIXTURE, ROUTER, Experts
from workers.architectures.specs import Role, TensorSpec, input_groups
from workers.containers.safetensors.schemes import Activations
from workers.expert_loop import ExpertLoop
from workers.weights import WeightReader

# Called with the matrices that share an input, and that input as [tokens, columns].
InputWatcher = Callable[[list[TensorSpec], Tensor], None]


def empty_model(architecture: Architecture) -> Any:
    """The causal language model, with no weights."""
    transformers.logging.set_verbosity_error()
    config = transformers.AutoConfig.for_model(
        **architecture.model_dump(mode="json"), bos_token_id=None, eos_token_id=None
    )
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")
    if name := architecture.rotary_module:
        rotary = type(getattr(model.base_model, name))(config)
        if divisors := getattr(architecture, "rope_divisors", None):
            rotary.inv_freq /= torch.tensor(divisors)
        setattr(model.base_model, name, rotary)
    if isinstance(architecture, Experts):
        sizes = architecture.num_experts, architecture.width, architecture.moe_intermediate_size
        for layer in model.base_model.get_submodule(architecture.blocks_module):
            layer.set_submodule(EXPERTS, ExpertLoop(*sizes))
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

    def holding(self, specs: list[TensorSpec]) -> AbstractContextManager[None]:
        return self._holding(self._read(specs))

    def module(self, name: str) -> Any:
        return self._model.get_submodule(name)

    def _in_block(self, block: int, name: str) -> Any:
        return self.module(f"{self._architecture.blocks_module}.{block}.{name}")

    @contextmanager
    def _rounding_inputs(self, block: int) -> Iterator[None]:
        with ExitStack() as hooks:
            for spec in self._architecture.tensors_of_block(block):
                if spec.role == Role.MATRIX and (rounding := self._weights.input_rounding(spec)):
                    hook = functools.partial(_round_input, *rounding)
                    hooks.enter_context(self.module(spec.module).register_forward_pre_hook(hook))
            yield

    def embed(self, tokens: np.ndarray) -> Tensor:
        positions = np.arange(tokens.shape[1])
        hidden = np.zeros((*tokens.shape, self._architecture.width), np.float32)
        for spec in self._architecture.input_tensors():
            hidden += self._weights.rows(spec, tokens if spec.role == Role.EMBEDDING else positions)
        return torch.from_numpy(hidden).to(self._device)

    def blocks(self, blocks: Sequence[int]) -> Iterator[int]:
        """Hold the weights of each block in turn, reading the next one's meanwhile."""
        loads = (self._read(self._architecture.tensors_of_block(block)) for block in blocks)
        for block, weights in zip(blocks, read_ahead(loads), strict=True):
            with self._holding(weights), self._rounding_inputs(block):
                yield block

    def layer(self, block: int, hidden: Tensor) -> Callable[[Tensor], Tensor]:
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
                hook = functools.partial(_show_input, functools.partial(watch, group))
                hooks.enter_context(self.module(group[0].module).register_forward_pre_hook(hook))
            yield

    def watching_mixture(self, block: int, watch: Callable[[Tensor], None]) -> AbstractContextManager[Any]:
        """`watch` sees what enters the block's mixture of experts, if it has one."""
        if not isinstance(self._architecture, Experts):
            return nullcontext()
        return self._in_block(block, MIXTURE).register_forward_pre_hook(functools.partial(_show_input, watch))

    def run(self, block: int, hidden: Tensor) -> Tensor:
        """Pass hidden states through the block that is being held."""
        layer = self.layer(block, hidden)
        result = torch.cat([layer(window[None]) for window in hidden])
        if self._weights.is_source and not result.isfinite().all():  # A variant's fault is for its gates.
            raise InputError(
                f"Block {block} gives values that are not finite. The model's weights are damaged."
            )
        return result

    def inputs_of(
        self, block: int, window: Tensor, matrices: Collection[str], *, from_mixture: bool = False
    ) -> dict[str, Tensor]:
        """What the named matrices read from one window, which enters the block or else its mixture.

        The block runs no further than it must. An expert that no token is routed to is left out.
        """
        seen = {}

        def keep(group: list[TensorSpec], inputs: Tensor) -> None:
            if group[0].name in matrices:
                seen[group[0].name] = inputs
            if len(seen) == len(matrices):
                raise _SeenEnough

        with self.watching(block, keep), suppress(_SeenEnough):
            if from_mixture:
                _, shares, chosen = self._in_block(block, ROUTER)(window)
                self._in_block(block, EXPERTS)(window, chosen, shares)
            else:
                self.layer(block, window[None])(window[None])
        return seen

    def final_norm(self, hidden: Tensor) -> Tensor:
        with self.holding(self._architecture.final_norm_tensors()):
            return self.module(self._architecture.final_norm_module)(hidden)


def _show_input(watch: Callable[[Tensor], None], _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    watch(inputs[0].flatten(0, -2))


def _round_input(kind: Activations, scale: float, _: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    return round_to_fp8(inputs[0]) if kind == "fp8" else round_to_nvfp4(inputs[0], scale)
