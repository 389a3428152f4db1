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
from vllm.model_executor.layers.fused_moe.oracle.int8 import Int8MoeBackend
from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import WNA16MoEBackend
from vllm.model_executor.layers.fused_moe.oracle.nvfp4 import NvFp4MoeBackend
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.quantization import modelopt
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors_embedding
from vllm.platforms import PlatformEnum
from vllm.utils.torch_utils import LayerName
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

from . import rounding, weights
from .weights import decode_integers, decode_matrix, decode_nvfp4

REPLACED_ATTENTION = (Attention, QwenGatedDeltaNetAttention)
_LAYERS = "vllm.model_executor.layers"
_EXPERTS = f"{_LAYERS}.quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"
_FP8_GROUP = 128
_ODD_INTEGERS = "the loader check decodes only 4-bit and 8-bit integers"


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

    @classmethod
    def _supports_quant_scheme(cls, *_: Any, **__: Any) -> bool:
        return True

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        """These kernels read the layout that the loader leaves."""


class IntegerKernel(_RunsAnywhere, choices.MPLinearKernel):
    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        return config.weight_type.size_bits in weights.INTEGER_BITS, _ODD_INTEGERS

    def apply_weights(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        packed, scale, zero_point = self._get_weight_params(layer)
        zeros = zero_point.data if self.config.zero_points else None
        return linear(
            x, decode_integers(packed.data, scale.data, zeros, self.config.weight_type.size_bits), bias
        )


class WeightOnlyNvfp4Kernel(_RunsAnywhere, choices.NvFp4LinearKernel):
    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        weight = decode_nvfp4(layer.weight.data, layer.weight_scale.data, layer.weight_global_scale.data)
        return linear(x, weight, bias)


class Nvfp4Kernel(WeightOnlyNvfp4Kernel):
    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return super().apply_weights(layer, rounding.to_nvfp4(x, layer.input_global_scale_inv.data), bias)


class Mxfp4Kernel(_RunsAnywhere, choices.MxFp4LinearKernel):
    """It takes 16-bit inputs, as Marlin does."""

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(x, weights.decode_mxfp4(layer.weight.data, layer.weight_scale.data), bias)


class DynamicInt8Kernel(_RunsAnywhere, choices.Int8ScaledMMLinearKernel):
    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        is_plain = config.is_channelwise and config.input_symmetric and not config.is_static_input_scheme
        return is_plain, "the loader check has INT8 only by row and by token"

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(rounding.to_int8(x), layer.weight.data.float() * layer.weight_scale.data, bias)


class BlockFp8Kernel(_RunsAnywhere, choices.Fp8BlockScaledMMLinearKernel):
    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None, **_: Any) -> Tensor:
        weight = decode_matrix({"weight": layer.weight.data, "weight_scale": layer.weight_scale.data})
        return linear(rounding.to_fp8(x, _FP8_GROUP), weight, bias)

    apply_block_scaled_mm = None  # Abstract, but called only by the method that is replaced above.


class DynamicFp8Kernel(_RunsAnywhere, choices.FP8ScaledMMLinearKernel):
    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        return not config.activation_quant_key.scale.static, "the loader check has no static FP8 kernel"

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        weight = layer.weight.data.float().T * layer.weight_scale.data.reshape(-1, 1)
        return linear(rounding.to_fp8(x), weight, bias)

    apply_scaled_mm = None  # Abstract, but called only by the method that is replaced above.


class PlainExperts(FusedMoEMethodBase):
    """Takes over after loading, before the weights would be repacked. Routing stays vLLM's own."""

    def __init__(self, layer: Any) -> None:
        super().__init__(layer.moe_config)
        self.rounds_to_nvfp4 = weights.is_nvfp4(layer) and not weights.has_weight_only_nvfp4(layer)
        self.bits = weights.integer_bits(layer)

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
        stacks = layer.named_parameters(recurse=False)
        own = {name.removeprefix(matrix): stack[expert] for name, stack in stacks if name.startswith(matrix)}
        codes = own.get("weight", x)
        if self.rounds_to_nvfp4:  # As in vLLM's emulation, the widest range of any expert serves them all.
            x = rounding.to_nvfp4(x, getattr(layer, f"{matrix}input_global_scale").min())
        elif codes.dtype == torch.float8_e4m3fn:
            x = rounding.to_fp8(x, _FP8_GROUP if weights.is_in_tiles(own["weight_scale"], codes) else None)
        elif codes.dtype == torch.int8:
            x = rounding.to_int8(x)
        return linear(x, decode_matrix(own, self.bits))


def _attend(self: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
    """One sequence with no cache. Each argument is [tokens, heads * width]."""
    count, (key, value) = len(query), rounding.as_cached(self, key, value)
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
    if self.num_bits not in weights.INTEGER_BITS:
        raise NotImplementedError(_ODD_INTEGERS)
    return decode_integers(layer.weight_packed.data[ids], layer.weight_scale.data[ids], None, self.num_bits)


def _use_plain_matmul(layer: Any, remove_weight: bool) -> None:
    layer.cpu_linear = linear


def _replace(module: str, name: str, replacement: Any) -> None:
    owner = import_module(module)
    getattr(owner, name)  # Fails if vLLM has moved it, rather than leave the original at work.
    setattr(owner, name, replacement)


def install() -> None:
    choices._POSSIBLE_KERNELS[PlatformEnum.CPU] = [IntegerKernel]
    choices._POSSIBLE_FP8_KERNELS[PlatformEnum.CPU] = [DynamicFp8Kernel]
    choices._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CPU] = [BlockFp8Kernel]
    choices._POSSIBLE_INT8_KERNELS[PlatformEnum.CPU] = [DynamicInt8Kernel]
    choices._POSSIBLE_MXFP4_KERNELS[PlatformEnum.CPU] = [Mxfp4Kernel]
    choices._POSSIBLE_NVFP4_KERNELS[PlatformEnum.CPU] = [Nvfp4Kernel]
    _replace(choices.__name__, "MarlinNvFp4LinearKernel", WeightOnlyNvfp4Kernel)
    _replace(layer_utils.__name__, "dispatch_cpu_unquantized_gemm", _use_plain_matmul)
    Attention.forward = _attend
    # Whether a real cache could be FP8 depends on the CPU, and this attention has none.
    CPUAttentionBackend.supports_kv_cache_dtype = lambda _: True
    _replace(f"{_LAYERS}.mamba.ops.cpu.gdn_attention", "cpu_gdn_attention_core", _delta_rule)
    compressed_tensors_embedding.CompressedTensorsEmbeddingWNA16Int.embedding = _look_up
    # It is ModelOpt's GPU kernels that want 16 bits, not its loader.
    modelopt.ModelOptNvFp4Config.get_supported_act_dtypes = lambda _: [torch.float32]

    # Loading needs only a backend's name. PlainExperts takes over before its kernel would be built.
    for module, family, backend in (
        (f"{_LAYERS}.fused_moe.unquantized_fused_moe_method", "unquantized", UnquantizedMoeBackend.TRITON),
        (f"{_EXPERTS}_wna16", "wna16", WNA16MoEBackend.TRITON),
        (f"{_EXPERTS}_w8a8_fp8", "fp8", Fp8MoeBackend.TRITON),
        (f"{_EXPERTS}_w8a8_int8", "int8", Int8MoeBackend.TRITON),
        (f"{_EXPERTS}_w4a4_nvfp4", "nvfp4", NvFp4MoeBackend.EMULATION),
        (modelopt.__name__, "nvfp4", NvFp4MoeBackend.EMULATION),
    ):
        _replace(module, f"select_{family}_moe_backend", lambda backend=backend, **_: (backend, None))
