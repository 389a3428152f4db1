"""What a forward pass would cost a GPU, counted on the CPU: memory, waits, and the precision of products."""

from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.tiny_models import tiny_config
from cluster.outputs import Context
from quantfleet_kernels.feedback import InputMoments, factorize
from workers.devices import assigned_devices
from workers.model import library
from workers.model.attention import LazyMask
from workers.model.sampling import _sample
from workers.model.skeleton import Skeleton

CPU = torch.device("cpu")
ATTENTIONS = {
    "llama": "grouped queries",
    "mistral": "a sliding window",
    "gemma2": "a soft cap",
    "gemma4_text": "keys and values shared between blocks",
    "gpt_oss": "sinks",
    "llama4_text": "chunks",
    "deepseek_v3": "keys wider than values",
}


@contextmanager
def random_model(family, **settings):
    config = tiny_config(family)
    config.update(settings)
    skeleton, random = Skeleton(config.to_json_string(), (), CPU), torch.Generator().manual_seed(0)
    weights = {
        name: torch.randn(shape, generator=random) * (shape[-1] ** -0.5 if shape[1:] else 1)
        for first, shape in skeleton.shapes.items()
        for name in skeleton.in_every_expert(first)
    }
    with skeleton.holding(weights):
        yield skeleton.model


def window(length):
    return torch.randint(100, (1, length), generator=torch.Generator().manual_seed(1))


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, _, arguments=(), named=None):
        result = function(*arguments, **named or {})
        made = (each for each in tree_leaves(result) if type(each) is Tensor)
        self.elements = max(self.elements, 0, *map(Tensor.numel, made))
        return result


@pytest.mark.parametrize("family", ATTENTIONS)
def test_bands_give_what_whole_attention_gives_forward_and_back(family, monkeypatch):
    def run(model):
        table = model.get_input_embeddings().weight.requires_grad_()
        logits = model(input_ids=window(600), use_cache=False).logits
        return logits, torch.autograd.grad(logits.square().sum(), table)[0]

    with random_model(family) as model:
        in_bands = run(model)
        monkeypatch.setattr(library, "LONGEST_WHOLE_WINDOW", 600)
        for ours, whole in zip(in_bands, run(model), strict=True):
            assert (ours - whole).abs().max() < 1e-4 * whole.abs().max()


@pytest.mark.parametrize("family", ATTENTIONS)
def test_the_largest_tensor_grows_linearly_even_where_no_fused_kernel_fits(family):
    def largest(model, length):
        with sdpa_kernel(SDPBackend.MATH), Largest() as seen:
            model.base_model(input_ids=window(length), use_cache=False)
        return seen.elements

    with random_model(family) as model:
        assert largest(model, 1536) <= 2 * largest(model, 768)


def test_a_window_of_8192_tokens_makes_no_square_and_keeps_none_for_its_gradient():
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes() // 4
        return tensor

    with random_model(
        "gemma2", num_hidden_layers=2, layer_types=["sliding_attention", "full_attention"]
    ) as model:
        model.get_input_embeddings().weight.requires_grad_()
        with Largest() as seen, torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            logits = model(input_ids=window(8192), use_cache=False, logits_to_keep=1).logits
        assert logits.isfinite().all()
    assert seen.elements <= model.config.num_attention_heads * 256 * 8192
    assert 0 < sum(kept.values()) < 8192**2


@pytest.mark.parametrize("family", ["bloom", "doge"])
def test_a_family_that_computes_with_its_mask_gets_it_whole(family, monkeypatch):
    with random_model(family) as model:
        whole = model(input_ids=window(40), use_cache=False).logits
        monkeypatch.setattr(library, "LONGEST_WHOLE_WINDOW", 8)
        torch.testing.assert_close(model(input_ids=window(40), use_cache=False).logits, whole)


def test_other_models_in_the_process_keep_their_masks():
    from transformers.masking_utils import create_sliding_window_causal_mask as mask_for

    with random_model("mistral") as model:
        theirs = type(model.config).from_dict(model.config.to_dict(), attn_implementation="sdpa")
        masks = [mask_for(config, torch.zeros(1, 600, 1), None, None) for config in (model.config, theirs)]
    assert [type(mask) for mask in masks] == [LazyMask, Tensor] and torch.equal(*masks)


class Waits(TorchFunctionMode):
    """Counts the calls that read a value back, or whose result has a shape that depends on values."""

    NAMES = "tolist item cpu numpy __bool__ __int__ __index__ __float__ nonzero unique bincount masked_select"
    count = 0

    def __torch_function__(self, function, _, arguments=(), named=None):
        name = getattr(function, "__name__", "")
        masks = (each for each in tree_leaves(arguments[1:]) if getattr(each, "dtype", None) == torch.bool)
        self.count += name in self.NAMES.split() or (name == "__getitem__" and any(True for _ in masks))
        return function(*arguments, **named or {})


@pytest.mark.parametrize("experts", [4, 32])
@pytest.mark.parametrize("is_sampling", [False, True])
def test_a_mixture_waits_once_a_block_however_many_experts_it_has(experts, is_sampling):
    def waits(blocks):
        with (
            random_model("qwen3_moe", num_experts=experts, num_hidden_layers=blocks) as model,
            Waits() as seen,
        ):
            if is_sampling:
                _sample(model, window(32).view(8, 4).tolist(), 4 + 3, 0, CPU)
            else:
                model(input_ids=window(64), use_cache=False)
        return seen.count

    assert waits(3) - waits(2) == (3 if is_sampling else 1)  # Three tokens are sampled.


def test_a_task_never_takes_cudnns_attention():
    with assigned_devices(SimpleNamespace(gpus=(), threads=1)):
        assert not torch.backends.cuda.cudnn_sdp_enabled()
        assert torch.backends.cuda.flash_sdp_enabled() and torch.backends.cuda.mem_efficient_sdp_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled()


class InTf32(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_function__(self, function, _, arguments=(), named=None):
        if torch.backends.cuda.matmul.fp32_precision == "tf32":
            self.calls[function] += 1
        return function(*arguments, **named or {})


def test_tf32_is_for_linear_layers_experts_too_and_nothing_else():
    ran = []
    with random_model("qwen3_moe") as model, InTf32() as seen:
        for layer in (each for each in model.modules() if isinstance(each, nn.Linear)):
            layer.register_forward_hook(lambda *_: ran.append(1))
        model(input_ids=window(16), use_cache=False)
    assert seen.calls == {nn.functional.linear: len(ran)}


def test_a_hessian_is_summed_in_tf32_and_factorized_in_float32():
    moments = InputMoments(32, CPU)
    with InTf32() as summing:
        moments.add(torch.eye(32), held_out=False)
    with InTf32() as factorizing:
        assert factorize(moments)
    assert summing.calls[Tensor.addmm_] == 1 and not factorizing.calls


def test_a_cpu_task_multiplies_in_whole_float32_and_leaves_torch_as_it_was():
    before, random = torch.backends.mkldnn.matmul.fp32_precision, torch.Generator().manual_seed(0)
    left, right = torch.randn(2, 256, 256, generator=random)
    with assigned_devices(Context(None, {})):
        assert (left @ right - left.double() @ right.double()).abs().max() < 1e-3  # bfloat16 gives 0.15.
    assert torch.backends.mkldnn.matmul.fp32_precision == before
