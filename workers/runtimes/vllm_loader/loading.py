"""Takes one checkpoint through vLLM's configuration, model class and loader, then predicts with it."""

import gc
import json
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.model_executor.models import registry
from vllm.plugins import load_general_plugins
from vllm.utils.torch_utils import set_default_torch_dtype

from . import Loaded, audit, kernels, rounding

_METHODS = (None, "compressed-tensors", "modelopt_fp4")
# How vLLM says that the fault lies with itself or with this machine, and not with the checkpoint.
_NOT_THE_CHECKPOINTS_FAULT = (
    "failed to be inspected",
    "can't allocate memory",
    "trust_remote_code",
    "Failed to find a kernel",
    "currently not supported in cpu",
    "MoE backend supports",
    "_OpNamespace",
    "not supported on CPU",
    "supported only for CUDA",
    "on a non-GPU platform",
    "requires the Triton kernels",
    "no valid sparse MLA backend",
    "dummy base class",  # One of torch.cuda's, in a build without CUDA.
)


def start(scratch: Path) -> None:
    kernels.install()
    # vLLM inspects each model class in a new process, which would import everything again.
    registry._run_in_subprocess = lambda inspect: inspect()
    load_general_plugins()
    with set_current_vllm_config(VllmConfig()):
        init_distributed_environment(1, 0, f"file://{scratch}/group", 0, backend="gloo")
        ensure_model_parallel_initialized(1, 1)


def check(folder: str, tokens: list[int]) -> Loaded:
    try:
        return _check(folder, tokens)
    except Exception as error:
        traceback.print_exc()
        cause = _describe(error)
        if unknown := _unknown_architecture(folder):
            return Loaded(unsupported=f"vLLM has no architecture {unknown}. A plugin can add it. {cause}")
        if isinstance(error, ImportError) or any(sign in str(error) for sign in _NOT_THE_CHECKPOINTS_FAULT):
            return Loaded(unsupported=cause)
        return Loaded(problems=[f"vLLM cannot load it: {cause}"])
    finally:
        gc.collect()


def _unknown_architecture(folder: str) -> str | None:
    """Asked only after a failure, because vLLM loads some such models through transformers."""
    try:
        names = json.loads(Path(folder, "config.json").read_text())["architectures"]
        return None if set(names) & set(registry.ModelRegistry.get_supported_archs()) else names[0]
    except (OSError, ValueError, LookupError, TypeError):
        return None


@torch.no_grad()
def _check(folder: str, tokens: list[int]) -> Loaded:
    arguments = EngineArgs(
        model=folder,
        dtype="float32",
        enforce_eager=True,
        skip_tokenizer_init=True,
        load_format="safetensors",
        compilation_config={"custom_ops": ["none"]},
        # The audit finds all that this would, and knows which tensors may be absent.
        model_loader_extra_config={"enable_weights_track": False},
    )
    if (method := arguments.create_model_config().quantization) not in _METHODS:
        return Loaded(unsupported=f"The loader check has no kernels for {method} checkpoints.")
    config = arguments.create_engine_config()

    with set_current_vllm_config(config), set_default_torch_dtype(torch.float32):
        loader = get_model_loader(config.load_config)
        model = loader.create_model(config, config.model_config).eval()
        audit.mark(model)
        _load(loader, model, config)
        if problems := audit.audit(model):
            return Loaded(problems=problems)
        return _predict(model, config, tokens)


def _load(loader: Any, model: nn.Module, config: Any) -> None:
    """Many of the loader's errors are bare assertions, so this adds the name of the tensor being loaded."""
    read_all = loader.get_all_weights
    current_name = None

    def read_and_note(*arguments: Any) -> Iterator[tuple[str, torch.Tensor]]:
        nonlocal current_name
        for name, tensor in read_all(*arguments):
            current_name = name
            yield name, tensor
        current_name = None

    loader.get_all_weights = read_and_note
    try:
        loader.load_weights(model, config.model_config)
    except Exception as error:
        if current_name:
            error.add_note(f"(at the tensor {current_name})")
        raise


def _predict(model: Any, config: Any, tokens: list[int]) -> Loaded:
    for layer in model.modules():
        if isinstance(layer, RoutedExperts):
            vars(layer)["quant_method"] = kernels.PlainExperts(layer)  # setattr would demand an nn.Module.
        # With no cache, such a layer would skip its work and raise nothing.
        elif isinstance(layer, AttentionLayerBase) and not isinstance(layer, kernels.REPLACED_ATTENTION):
            return Loaded(no_logits_because=f"The loader check has no kernel for {type(layer).__name__}.")
    process_weights_after_loading(model, config.model_config, torch.device("cpu"))
    positions = torch.arange(len(tokens))
    if config.model_config.uses_mrope:  # Text has the same position in time, height and width.
        positions = positions.repeat(3, 1)

    def run() -> np.ndarray:
        with set_forward_context(None, config, num_tokens=len(tokens)):
            hidden = model(input_ids=torch.tensor(tokens), positions=positions)
            return model.compute_logits(hidden).float().numpy()

    try:
        with rounding.turned_off() as passed_over:
            unrounded = run()
        logits = run() if passed_over else unrounded
    except Exception as error:  # The weights are in place, so what is lacking is some kernel.
        traceback.print_exc()
        return Loaded(no_logits_because=f"Its forward pass does not run on the CPU: {_describe(error)}")
    problems = [] if np.isfinite(logits).all() else ["Its logits are not all finite."]
    return Loaded(problems=problems, logits=logits, unrounded_logits=unrounded)


def _describe(error: Exception) -> str:
    text = " ".join(f"{type(error).__name__}: {error}".split())
    for long_list in ("The available parameters", "Supported architectures"):
        text = text.partition(long_list)[0]
    return " ".join([text[:500].strip(" :"), *getattr(error, "__notes__", ())])
