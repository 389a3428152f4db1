"""Plain torch in the place of the kernels that the official wheel has only for GPUs.

Which scheme a layer gets, its parameters and how tensors reach them all remain vLLM's own work.
Weights stay packed and are decoded at each use, so memory stays near the checkpoint's size.
"""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, scaled_dot_product_attention, softplus
from transformers.models.qwen3_5.modeling_qwen3_5 import causal_conv1d_fn, torch_chunk_gated_delta_rule
from vllm.forward_context import get_forward_context
from vllm.model_executor.kernels import linear as choices
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.activation import get_act_and_mul_fn
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import WNA16MoEBackend
from vllm.model_executor.layers.fused_moe.oracle.nvfp4 import NvFp4MoeBackend
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.quantization import modelopt
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors_embedding
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import ref_nvfp4_quant_dequant
from vllm.platforms import PlatformEnum
from vllm.utils.torch_utils import LayerName

from .weights import decode_integers, decode_matrix, decode_nvfp4, has_weight_only_nvfp4, is_nvfp4

REPLACED_ATTENTION = (Attention, QwenGatedDeltaNetAttention)
_LAYERS = "vllm.model_executor.layers"
_EXPERTS = f"{_LAYERS}.quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"
_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max


class _RunsAnywhere:
    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, None]:
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        return True, None

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        """These kernels read the layout that the loader leaves."""


class IntegerKernel(_RunsAnywhere, choices.MPLinearKernel):
    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        return config.weight_type.size_bits == 4, "the loader check decodes only 4-bit integers"

    def apply_weights(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        packed, scale, zero_point = self._get_weight_params(layer)
        zeros = zero_point.data if self.config.zero_points else None
        return linear(x, decode_integers(packed.data, scale.data, zeros), bias)


class WeightOnlyNvfp4Kernel(_RunsAnywhere, choices.NvFp4LinearKernel):
    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        weight = decode_nvfp4(layer.weight.data, layer.weight_scale.data, layer.weight_global_scale.data)
        return linear(x, weight, bias)


class DynamicFp8Kernel(_RunsAnywhere, choices.FP8ScaledMMLinearKernel):
    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        return not config.activation_quant_key.scale.static, "the loader check has no static FP8 kernel"

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        weight = layer.weight.data.float().T * layer.weight_scale.data.reshape(-1, 1)
        return linear(round_to_fp8(x), weight, bias)

    apply_scaled_mm = None  # Abstract, but called only by the method that is replaced above.


class PlainExperts(FusedMoEMethodBase):
    """Takes over after loading, before the weights would be repacked. Routing stays vLLM's own."""

    def __init__(self, layer: Any) -> None:
        super().__init__(layer.moe_config)
        self.rounds_to_nvfp4 = is_nvfp4(layer) and not has_weight_only_nvfp4(layer)

    create_weights = None  # Abstract, but the layer has its weights already.

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's kernels read it."""

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any) -> Tensor:
        if self.moe.has_bias or layer.swiglu_limit or layer.apply_router_weight_on_input:
            raise NotImplementedError("the loader check has no experts with biases, clamps or weighted input")
        activation = get_act_and_mul_fn(layer.activation.value)
        mixed = torch.zeros_like(x)
        for expert in topk_ids.unique().tolist():
            tokens, ranks = torch.where(topk_ids == expert)
            inner = activation(self._project(layer, "w13_", expert, x[tokens]))
            mixed[tokens] += self._project(layer, "w2_", expert, inner) * topk_weights[tokens, ranks, None]
        return mixed

    def _project(self, layer: Any, matrix: str, expert: int, x: Tensor) -> Tensor:
        if self.rounds_to_nvfp4:  # As in vLLM's emulation, the widest range of any expert serves them all.
            x = ref_nvfp4_quant_dequant(x, getattr(layer, f"{matrix}input_global_scale").min(), block_size=16)
        elif hasattr(layer, "w2_weight") and layer.w2_weight.dtype == torch.float8_e4m3fn:
            x = round_to_fp8(x)
        stacks = layer.named_parameters(recurse=False)
        own = {name.removeprefix(matrix): stack[expert] for name, stack in stacks if name.startswith(matrix)}
        return linear(x, decode_matrix(own))


def round_to_fp8(x: Tensor) -> Tensor:
    step = x.abs().amax(-1, keepdim=True).clamp(min=1 / 512) / _FP8_MAX
    return (x / step).to(torch.float8_e4m3fn).float() * step


def _attend(self: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
    """One sequence with no cache. Each argument is [tokens, heads * width]."""
    count = len(query)
    visible = torch.ones(count, count, dtype=torch.bool).tril()
    if self.sliding_window:
        visible = visible.triu(1 - self.sliding_window)
    q = query.reshape(count, self.num_heads, -1).transpose(0, 1)
    k = key.reshape(count, self.num_kv_heads, -1).transpose(0, 1)
    v = value.reshape(count, self.num_kv_heads, -1).transpose(0, 1)
    mixed = scaled_dot_product_attention(q, k, v, visible, scale=self.impl.scale, enable_gqa=True)
    return mixed.transpose(0, 1).reshape(count, -1)


def _delta_rule(
    mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, layer_name: LayerName
) -> None:
    """What Gated DeltaNet does between its projections, for one sequence with no cache."""
    layer = get_forward_context().no_compile_layers[layer_name.value]
    mixed = causal_conv1d_fn(mixed_qkv.T[None], layer.conv1d.weight[:, 0], activation=layer.activation).mT
    q, k, v = mixed.split([layer.key_dim, layer.key_dim, layer.value_dim], dim=-1)
    q, k = (x.unflatten(-1, (layer.num_k_heads, -1)) for x in (q, k))
    v = v.unflatten(-1, (layer.num_v_heads, -1))
    decay = -layer.A_log.exp() * softplus(a[None] + layer.dt_bias)
    read, _ = torch_chunk_gated_delta_rule(q, k, v, decay, b[None].sigmoid(), use_qk_l2norm_in_kernel=True)
    core_attn_out.copy_(read[0])


def _look_up(self: Any, layer: Any, ids: Tensor) -> Tensor:
    """The rows of an embedding that is quantized to symmetric integers."""
    if self.num_bits != 4:
        raise NotImplementedError("the loader check decodes only 4-bit integers")
    return decode_integers(layer.weight_packed.data[ids], layer.weight_scale.data[ids], None)


def _use_plain_matmul(layer: Any, remove_weight: bool) -> None:
    layer.cpu_linear = linear


def _replace(module: str, name: str, replacement: Any) -> None:
    owner = import_module(module)
    getattr(owner, name)  # Fails if vLLM has moved it, rather than leave the original at work.
    setattr(owner, name, replacement)


def install() -> None:
    choices._POSSIBLE_KERNELS[PlatformEnum.CPU] = [IntegerKernel]
    choices._POSSIBLE_FP8_KERNELS[PlatformEnum.CPU] = [DynamicFp8Kernel]
    choices._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CPU] = []
    choices._POSSIBLE_NVFP4_KERNELS[PlatformEnum.CPU] = [choices.EmulationNvFp4LinearKernel]
    _replace(choices.__name__, "MarlinNvFp4LinearKernel", WeightOnlyNvfp4Kernel)
    _replace(layer_utils.__name__, "dispatch_cpu_unquantized_gemm", _use_plain_matmul)
    Attention.forward = _attend
    _replace(f"{_LAYERS}.mamba.ops.cpu.gdn_attention", "cpu_gdn_attention_core", _delta_rule)
    compressed_tensors_embedding.CompressedTensorsEmbeddingWNA16Int.embedding = _look_up
    # It is ModelOpt's GPU kernels that want 16 bits, not its loader.
    modelopt.ModelOptNvFp4Config.get_supported_act_dtypes = lambda _: [torch.float32]

    # Loading needs only a backend's name. PlainExperts takes over before its kernel would be built.
    for module, family, backend in (
        (f"{_LAYERS}.fused_moe.unquantized_fused_moe_method", "unquantized", UnquantizedMoeBackend.TRITON),
        (f"{_EXPERTS}_wna16", "wna16", WNA16MoEBackend.TRITON),
        (f"{_EXPERTS}_w8a8_fp8", "fp8", Fp8MoeBackend.TRITON),
        (f"{_EXPERTS}_w4a4_nvfp4", "nvfp4", NvFp4MoeBackend.EMULATION),
        (modelopt.__name__, "nvfp4", NvFp4MoeBackend.EMULATION),
    ):
        _replace(module, f"select_{family}_moe_backend", lambda backend=backend, **_: (backend, None))
