"""Our safetensors, judged by vLLM's loader and by transformers with compressed-tensors."""

import os
import shutil
from functools import partial

import numpy as np
import pytest
import torch
import transformers

import jobs
from benchmarks.tiny_models import save_tiny_model
from jobs.policy.schemes import SCHEMES
from tests.support.checkpoints import config_of, decoded, folder_of
from tests.support.models import SMOLLM, add_mtp, edit_weights, make_model
from tests.support.runs import manifest_of
from tests.support.vllm import load_with_parameters, required_vllm
from tests.support.vllm_names import expected_parameters
from tests.workers.runtimes.checkpoints import kl_from, model_holding

TOKENS = list(range(40, 72))
GATE = 0.005  # The runtime gate's limit on KL.
CACHED = {"kv_cache": "fp8"}
EVERY_KIND = ["W8A16", "W8A8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP4A16"]
MIXED = {
    "type": "NVFP4A4",
    "name": "mixed",
    "tensor_types": [r"self_attn\.[qkv]=FP8", "o_proj=W8A16"],
} | CACHED
MODELS = {
    "llama": (
        {"shard_size": "1MB"},
        [{"type": "W4A16", "tensor_types": "lm_head=INT4"}, "NVFP4A16", "W4A16_ASYM", *EVERY_KIND, MIXED],
    ),
    "granitemoe": (
        {"tie_word_embeddings": True},
        [{"type": "W4A16", "tensor_types": r"layers\.0\..*experts=W4A16_ASYM"}],
    ),
    "mistral": ({}, [{"type": "W4A16_NVFP4"} | CACHED]),
    "qwen2": ({}, [{"type": "W4A16_ASYM", "group_size": 32}]),
    "qwen3": ({"tie_word_embeddings": True}, ["NVFP4A4"]),
    "qwen3_moe": ({}, ["W4A16", "W4A16_NVFP4", "NVFP4A16", *EVERY_KIND, MIXED]),
    "qwen3_5_text": (
        {"tower": True},
        [
            {"type": "NVFP4A16", "tensor_types": ["linear_attn=NVFP4", "self_attn=FP8"]} | CACHED,
            {"type": "W4A16_ASYM", "text_only": True},
        ],
    ),
    "qwen3_5_moe_text": (
        {"tower": True},
        [
            {"type": "W4A16_NVFP4", "tensor_types": r"layers\.0\.mlp\.experts=BF16"},
            {"type": "NVFP4A4", "text_only": True},
        ],
    ),
}
RESPELLED = {"granitemoehybrid": "mamba.out_proj=FP8", "exaone": r"h\.1\.=FP8"}  # vLLM has other names.
LOADED_WITHOUT_LOGITS = ["gpt_oss", *RESPELLED]
ON_A_REAL_MODEL = ["W4A16_ASYM", "NVFP4A4"]
NEED_A_GPU = ["glm_moe_dsa", "nemotron_h"]
CASES = [
    f"{name} {v.get('name', v['type']) if isinstance(v, dict) else v}"
    for name, (_, variants) in MODELS.items()
    for v in variants
]


def prefixed(weights):
    for name in list(weights):
        weights[name.replace("model.", "model.language_model.")] = weights.pop(name)


DAMAGE = {
    "missing": (
        "llama W4A16_ASYM",
        lambda w: w.pop("model.layers.1.self_attn.v_proj.weight_zero_point"),
        "weight_zero_point",
    ),
    "unequal": (
        "llama NVFP4A16",
        lambda w: w["model.layers.0.self_attn.v_proj.weight_global_scale"].mul_(2),
        "qkv_proj",
    ),
    "cache": ("llama mixed", lambda w: w.pop("model.layers.1.self_attn.v_scale"), "attn.v_scale"),
    "prefix": ("llama NVFP4A16", prefixed, "language_model"),
}
# These load, and only the logits show them.
WRONG_SCALES = {f"llama {name}": "model.layers.1.mlp.down_proj" for name in EVERY_KIND}
WRONG_SCALES |= {f"qwen3_moe {name}": "model.layers.0.mlp.experts.1.down_proj" for name in EVERY_KIND}


def double_a_scale(module, weights):
    scale = weights[f"{module}.weight_scale"]
    scale += scale if scale.is_floating_point() else 1  # MXFP4's are exponents.


@pytest.fixture(scope="module")
def tiny(small_data, tmp_path_factory):
    """Each case's folder, and what vLLM made of it."""
    runtime, root, folders = required_vllm(), tmp_path_factory.mktemp("vllm"), {}
    for name, (settings, variants) in MODELS.items():
        model = make_model(root / name, name, **settings)
        if name.startswith("qwen3_5"):
            add_mtp(model)
        data = small_data | {"eval_tokens": 0, "shard_windows": 8, "method": "awq"}
        split = {"split_size": "300KB"} if name in ("granitemoe", "qwen3_5_moe_text") else {}
        result = jobs.submit(
            jobs.load_recipe(model=str(model), variants=variants, **data | split), store=root / "store"
        )
        folders |= {f"{name} {variant.name}": folder_of(variant) for variant in result.variants}
    for name in LOADED_WITHOUT_LOGITS + NEED_A_GPU:
        save_tiny_model(name, root / name)
        keys = {"variants": "W4A16", "group_size": 32, "method": "rtn", "eval_tokens": 0}
        keys |= {"tensor_types": RESPELLED[name]} if name in RESPELLED else {}
        result = jobs.submit(jobs.load_recipe(model=str(root / name), **keys), store=root / "store")
        folders[name] = folder_of(result.variants[0])
    for name, (case, change, _) in DAMAGE.items():
        edit_weights(folders.setdefault(name, shutil.copytree(folders[case], root / name)), change)
    for case, module in WRONG_SCALES.items():
        folders[f"wrong {case}"] = shutil.copytree(folders[case], root / f"wrong {case}")
        edit_weights(folders[f"wrong {case}"], partial(double_a_scale, module))
    loaded = load_with_parameters(runtime, list(folders.values()), TOKENS, root)
    return dict(zip(folders, zip(folders.values(), loaded, strict=True), strict=True))


@pytest.mark.parametrize("case", CASES)
def test_every_parameter_that_vllm_takes_equals_our_decode(tiny, case):
    folder, loaded = tiny[case]
    assert (loaded.unsupported, loaded.problems) == (None, [])
    expected = expected_parameters(decoded(folder))
    assert loaded.parameters.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(
            loaded.parameters[name].reshape(values.shape), values, rtol=1e-5, err_msg=name
        )


@pytest.mark.parametrize("case", CASES)
def test_vllm_predicts_as_transformers_does_with_our_decode(tiny, case):
    folder, loaded = tiny[case]
    assert loaded.no_logits_because is None
    assert kl_from(model_holding(folder, decoded(folder)), TOKENS, loaded.unrounded_logits) < GATE
    declared = config_of(folder)["quantization_config"]
    rounds = any(group.get("input_activations") for group in declared["config_groups"].values())
    assert np.array_equal(loaded.logits, loaded.unrounded_logits) != bool(
        rounds or declared.get("kv_cache_scheme")
    )


@pytest.mark.parametrize("name", LOADED_WITHOUT_LOGITS)
def test_every_parameter_is_filled(tiny, name):
    assert (tiny[name][1].unsupported, tiny[name][1].problems) == (None, [])


@pytest.mark.parametrize("name", NEED_A_GPU)
def test_a_family_that_vllm_builds_only_on_a_gpu_is_not_refused(tiny, name):
    assert tiny[name][1].problems == []
    assert tiny[name][1].unsupported.startswith("NotImplementedError")


@pytest.mark.parametrize("name", DAMAGE)
def test_the_loader_check_fails_on_damage(tiny, name):
    assert DAMAGE[name][2] in " ".join(tiny[name][1].problems)


@pytest.mark.parametrize("case", WRONG_SCALES)
def test_a_wrong_scale_shows_in_the_logits(tiny, case):
    sound, (_, wrong) = tiny[case][0], tiny[f"wrong {case}"]
    assert kl_from(model_holding(sound, decoded(sound)), TOKENS, wrong.unrounded_logits) > GATE


@pytest.mark.parametrize("name", [*EVERY_KIND, "mixed"])
def test_transformers_predicts_as_vllm_does_with_activations_rounded(tiny, name):
    folder, loaded = tiny[f"llama {name}"]
    model = load(folder)
    model(torch.tensor([TOKENS]))  # This decompresses it.
    assert kl_from(torch.nn.Module.float(model), TOKENS, loaded.logits) < (0.5 if name == "mixed" else 0.02)


@pytest.fixture(scope="module")
def smollm(texts, tmp_path_factory):
    keys = {"calibration": str(texts / "calibration.txt"), "calibration_tokens": 128, "eval_tokens": 0}
    variants = [ON_A_REAL_MODEL[0], {"type": ON_A_REAL_MODEL[1], "tensor_types": "self_attn=W8A8"} | CACHED]
    recipe = jobs.load_recipe(model=SMOLLM, variants=variants, method="imatrix", group_size=64, **keys)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUANTFLEET_VLLM", str(required_vllm().program))
        return jobs.submit(recipe, store=tmp_path_factory.mktemp("smollm"))


def test_the_job_records_a_loader_check_of_every_variant_of_a_real_model(smollm):
    for variant in manifest_of(smollm.release).variants:
        checks = {check.name: check for check in variant.checks}
        assert (checks["runtime"].status, checks["stops"].status) == ("passed", "not run")
        assert variant.runtime.kind == "loader check"
        assert f"against a limit of {GATE}" in checks["runtime"].detail
        assert ("from our simulation" in checks["runtime"].detail) == bool(SCHEMES[variant.type].activations)


def load(folder):
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).requires_grad_(
        False
    )


@pytest.mark.parametrize("name", ON_A_REAL_MODEL)
def test_transformers_loads_a_real_model_and_holds_our_decode(smollm, name):
    folder = folder_of(next(variant for variant in smollm.variants if variant.name == name))
    model, tokenizer = load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    logits = model(**tokenizer("one, two, three, four,", return_tensors="pt")).logits
    assert tokenizer.decode(logits[0, -1].argmax()) == " five"
    module = "model.layers.7.mlp.down_proj"
    held = model.get_submodule(module).weight.float()
    np.testing.assert_allclose(held, decoded(folder, module)[f"{module}.weight"], rtol=2**-6)


def test_a_release_that_vllm_cannot_load_is_refused(model, quantize, monkeypatch):
    monkeypatch.setenv("QUANTFLEET_VLLM", str(required_vllm().program))
    # As on a GPU: an environment that cannot serve must still give its loader's verdict.
    monkeypatch.setenv("QUANTFLEET_VLLM_SERVES_ON_CPU", "1")
    monkeypatch.setattr(
        "workers.containers.safetensors.declarations._unquantized", lambda _: {"re:.*down_proj": None}
    )
    monkeypatch.setattr("cluster.cache.Cache.doubt", lambda *_: None)  # Spares the second try.
    with pytest.raises(jobs.JobFailed, match=r"runtime failed: .*down_proj") as refused:
        quantize(model, "FP8_DYNAMIC", eval_tokens=0)
    assert refused.value.exit_code == 3


@pytest.mark.skipif(
    not os.environ.get("QUANTFLEET_TEST_VLLM_SERVER"),
    reason="QUANTFLEET_TEST_VLLM_SERVER names no vLLM that can serve",
)
def test_a_job_serves_the_release_beside_its_source(quantize, monkeypatch):
    monkeypatch.setenv("QUANTFLEET_VLLM", os.environ["QUANTFLEET_TEST_VLLM_SERVER"])
    monkeypatch.setenv("QUANTFLEET_VLLM_SERVES_ON_CPU", "1")
    canary = {
        "messages": [{"role": "user", "content": "What is the capital of Italy?"}],
        "expect": "Rome",
        "max_tokens": 12,
    }
    options = {
        "serve_flags": ["--enforce-eager", "--kv-cache-memory-bytes", "100000000"],
        "canaries": [canary],
    }
    result = quantize(
        SMOLLM, "FP8_DYNAMIC", eval_tokens=0, vllm=options, gates={"require": ["runtime", "stops", "panel"]}
    )
    runtime = manifest_of(result.release).variants[0].runtime
    assert runtime.kind == "served"
    assert runtime.serving.tokens_per_second > 0 < runtime.source_serving.tokens_per_second
    assert "Rome" in runtime.replies[-1].source_text
