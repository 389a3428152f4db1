"""Plain torch in the place of the kernels for experts. Routing and shared experts stay vLLM's own."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from vllm.model_executor.layers.activation import get_act_and_mul_fn
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import ref_nvfp4_quant_dequant

from .kernels import round_to_fp8
from .weights import has_weight_only_nvfp4, is_nvfp4, take_decoded


class PlainExperts(FusedMoEMethodBase):
    """Takes over from a layer's own method after loading, before that would repack the weights."""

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
        tensors = {name: stack[expert] for name, stack in layer.named_parameters(recurse=False)}
        return linear(x, take_decoded(tensors, matrix))
