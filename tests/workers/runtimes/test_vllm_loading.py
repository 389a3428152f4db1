"""The loader check, against the official wheel. Every checkpoint here goes through one process."""

import re
import sys

import numpy as np
import pytest
import torch

from cluster.errors import InputError, QuantfleetError
from tests.support.models import edit_json, edit_weights
from tests.support.vllm import load_with_parameters, required_vllm, vllm_at
from tests.support.vllm_names import expected_parameters
from tests.workers.runtimes.checkpoints import kl_from, write_checkpoint
from workers.runtimes.runtime import Runtime
from workers.runtimes.vllm import check_loading, find_vllm
from workers.runtimes.vllm_loader import SUITED_VERSION

TOKENS = list(range(3, 15))
DENSE = [
    ("llama", "W4A16_ASYM", 32),
    ("llama", "W4A16_NVFP4", 16),
    ("mistral", "W4A16", 128),
    ("qwen2", "NVFP4A16", 16),
    ("qwen3", None, None),
    ("qwen3", "W4A16", 64, ("model.embed_tokens", "lm_head")),
    ("qwen3", "NVFP4", 16),
    ("qwen3", "FP8_DYNAMIC", None),
]
ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
EXPERTS_AND_DELTA_NET = [
    ("qwen3_moe", None, None),
    ("qwen3_moe", "W4A16", 64),
    # Only the experts, so that no other layer's rounding of activations can pass for theirs.
    ("qwen3_moe", "FP8_DYNAMIC", None, (), ATTENTION),
    ("qwen3_moe", "NVFP4", 16, (), ATTENTION),
    ("qwen3_5_text", "NVFP4A16", 16),
    ("qwen3_5_moe_text", "W4A16_ASYM", 64),
    ("qwen3_5_moe_text", "NVFP4A16", 16),
    ("qwen3_5", "W4A16_ASYM", 64),
    ("qwen3_5_moe", "W4A16_NVFP4", 16),
]
FAMILIES = [(kind, "W4A16") for kind in ("granite", "granitemoe", "idefics3", "mixtral", "olmo2", "smollm3")]
LAYER = "model.layers.0"


def drop(name):
    return lambda tensors: tensors.pop(f"{LAYER}.{name}")


def halve(name):
    return lambda tensors: tensors.update({f"{LAYER}.{name}": tensors[f"{LAYER}.{name}"] / 2})


def rename(old, new):
    return lambda tensors: tensors.update({n.replace(old, new, 1): tensors.pop(n) for n in list(tensors)})


def narrow(name):
    return lambda tensors: tensors.update({f"{LAYER}.{name}": tensors[f"{LAYER}.{name}"][:, :1].clone()})


def swap_experts(tensors):
    for name in [name for name in tensors if name.startswith(f"{LAYER}.mlp.experts.0.")]:
        other = name.replace("experts.0.", "experts.1.")
        tensors[name], tensors[other] = tensors[other], tensors[name]


# These load soundly, so only the logits can show them.
FAULTS = {"swapped experts": swap_experts, "wrong scale": halve("mlp.experts.1.down_proj.weight_scale")}
DAMAGE = {
    "zero point": (
        "W4A16_ASYM",
        drop("mlp.down_proj.weight_zero_point"),
        "No tensor .*down_proj.weight_zero_p",
    ),
    "fused zero point": (
        "W4A16_ASYM",
        drop("self_attn.k_proj.weight_zero_point"),
        "zero_point .* for k_proj",
    ),
    "fused scale": ("W4A16", drop("self_attn.v_proj.weight_scale"), "qkv_proj.weight_scale .* for v_proj"),
    "fused codes": ("NVFP4A16", drop("mlp.up_proj.weight_packed"), "weight_packed .* for up_proj"),
    "fused matrix": (None, drop("self_attn.q_proj.weight"), "qkv_proj.weight .* for q_proj"),
    "tensor scale": ("W4A16_NVFP4", drop("self_attn.k_proj.weight_scale_2"), "weight_scale_2 .* for k_proj"),
    "unequal": ("NVFP4A16", halve("self_attn.v_proj.weight_global_scale"), "weight_global_scale differs"),
    "unequal modelopt": ("W4A16_NVFP4", halve("mlp.up_proj.weight_scale_2"), "weight_scale_2 differs"),
    "unequal inputs": ("NVFP4", halve("mlp.up_proj.input_global_scale"), "input_global_scale differs"),
    "shape": ("W4A16", narrow("mlp.down_proj.weight_packed"), r"layers\.0\.mlp\.down_proj\.weight_packed"),
    "prefix": ("W4A16", rename("model.", "model.decoder."), r"model\.decoder"),
    "expert": ("W4A16_ASYM", drop("mlp.experts.2.up_proj.weight_zero_point"), "zero_point .* for expert 2"),
    "expert scales": ("NVFP4A16", halve("mlp.experts.1.up_proj.weight_global_scale"), "of expert 1 differs"),
}
PLUGIN = """
def register():
    from vllm import ModelRegistry
    from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM

    class Plugged(Qwen3ForCausalLM):
        def load_weights(self, weights):
            return super().load_weights((name.replace("odd.", "model."), value) for name, value in weights)

    ModelRegistry.register_model("PluggedForCausalLM", Plugged)
"""


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    """For each case: what the check found, transformers' model, and the decoded weights."""
    runtime, root = required_vllm(), tmp_path_factory.mktemp("checkpoints")
    folders, written = {}, {}

    def add(case, *arguments):
        folders[case] = root / str(len(folders))
        written[case] = write_checkpoint(folders[case], *arguments)
        return folders[case]

    # The damaged ones come first, to show that a failure spoils nothing after it.
    for case, (scheme, change, _) in DAMAGE.items():
        edit_weights(add(case, "qwen3_moe" if "expert" in case else "qwen3", scheme), change)
    for case, change in FAULTS.items():
        edit_weights(add(case, "qwen3_moe", "W4A16"), change)
    add("convolution", "lfm2")
    for case in ("Unheard", "Plugged"):
        edit_json(add(case, "qwen3") / "config.json", architectures=[f"{case}ForCausalLM"])
        edit_weights(folders[case], rename("model.", "odd."))
    edit_json(add("awq", "qwen3") / "config.json", quantization_config={"quant_method": "awq", "bits": 4})
    edit_weights(add("nested", "qwen3_5_text", "W4A16"), rename("model.", "model.language_model."))
    for case in DENSE + EXPERTS_AND_DELTA_NET + FAMILIES:
        add(case, *case)
    found = load_with_parameters(runtime, list(folders.values()), TOKENS, root, PLUGIN)
    return {case: (loaded, *written[case]) for case, loaded in zip(folders, found, strict=True)}


@pytest.mark.parametrize("case", [*DENSE, *EXPERTS_AND_DELTA_NET, "nested", "Plugged"], ids=str)
def test_vllm_holds_the_decoded_weights(checked, case):
    loaded, _, decoded = checked[case]
    assert (loaded.problems, loaded.unsupported) == ([], None)
    expected = expected_parameters(decoded)
    assert loaded.parameters.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(loaded.parameters[name], values, rtol=1e-6, err_msg=name, strict=True)


@pytest.mark.parametrize("case", [*DENSE, *EXPERTS_AND_DELTA_NET, *FAMILIES], ids=str)
def test_logits_are_those_of_the_decoded_weights(checked, case):
    loaded, model, _ = checked[case]
    assert (loaded.problems, loaded.no_logits_because) == ([], None)
    expected = model(torch.tensor([TOKENS])).logits[0].numpy()
    assert (loaded.logits.shape, loaded.logits.dtype) == (expected.shape, np.float32)
    # The reference does not round activations, so vLLM must differ from it where the scheme does.
    least, most = {"NVFP4": (0.05, 0.6), "FP8_DYNAMIC": (0.01, 0.2)}.get(case[1], (0, 1e-4))
    assert least <= np.linalg.norm(loaded.logits - expected) / np.linalg.norm(expected) < most


@pytest.mark.parametrize("case", FAULTS)
def test_a_fault_among_the_experts_shows_in_the_logits(checked, case):
    loaded, model, _ = checked[case]
    assert loaded.problems == []
    assert kl_from(model, TOKENS, loaded.logits) > 0.005


def test_a_layer_with_no_stand_in_gives_no_logits_rather_than_wrong_ones(checked):
    loaded = checked["convolution"][0]
    assert (loaded.problems, loaded.logits) == ([], None)
    assert "no kernel for ShortConv" in loaded.no_logits_because


@pytest.mark.parametrize("case", DAMAGE)
def test_damage_is_named(checked, case):
    loaded = checked[case][0]
    (problem,) = loaded.problems
    assert re.search(DAMAGE[case][2], problem), problem
    assert loaded.unsupported is None


@pytest.mark.parametrize("case", ["Unheard", "awq"])
def test_an_unknown_architecture_or_method_is_not_a_failure(checked, case):
    loaded = checked[case][0]
    assert loaded.problems == []
    assert case in loaded.unsupported


def test_another_version_is_not_run(tmp_path):
    (loaded,) = check_loading(Runtime("vLLM", "0.32.0", tmp_path / "absent"), [tmp_path], TOKENS)
    assert loaded.problems == []
    assert "not 0.32.0" in loaded.unsupported


def test_an_environment_that_cannot_start_is_an_error(tmp_path):
    python = tmp_path / "python"
    python.write_text("#!/bin/sh\necho 'ModuleNotFoundError: No module named torch'; exit 1\n")
    python.chmod(0o755)
    with pytest.raises(QuantfleetError, match=r"(?s)code 1 at its start.*No module named torch"):
        check_loading(Runtime("vLLM", SUITED_VERSION, python), [tmp_path], TOKENS)


def test_finding_vllm(monkeypatch, tmp_path):
    monkeypatch.delenv("QUANTFLEET_VLLM", raising=False)
    assert find_vllm() is None
    for unusable, cause in ((tmp_path / "absent", "cannot be run"), (sys.executable, "has no vLLM")):
        with pytest.raises(InputError, match=f"{cause}.*Set QUANTFLEET_VLLM"):
            vllm_at(unusable)
    assert required_vllm().version == SUITED_VERSION
