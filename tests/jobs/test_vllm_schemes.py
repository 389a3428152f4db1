"""Several schemes in one variant, KV-cache scales, the ladder, and what a plan says of GPUs."""

from pathlib import Path

import pytest
import torch
import transformers

import jobs
from benchmarks.tiny_models import save_tiny_model
from tests.support.checkpoints import config_of, folder_of, omni_model, tensors_in
from tests.support.models import edit_weights, make_model
from tests.support.runs import cli, manifest_of
from tests.support.vocabularies import CALIBRATION_TEXT, bpe_tokenizer

FOR_VLLM = {"container": "compressed-tensors"}


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("moe") / "moe", "qwen3_moe")


@pytest.fixture
def plan(tmp_path):
    def of(model, *variants, **keys):
        recipe = jobs.load_recipe(model=str(model), variants=list(variants) or None, **keys)
        return jobs.dry_run(recipe, store=tmp_path / "store")

    return of


def types_of(variant, part=""):
    return {tensor.type for tensor in variant.tensors if tensor.method and part in tensor.name}


def test_fp8_needs_no_data_and_uses_what_is_given(plan, tiny_llama, small_data):
    (plain,) = plan(tiny_llama, "fp8").variants
    assert (plain.name, plain.method) == ("FP8_DYNAMIC", "rtn")
    assert plan(tiny_llama, "FP8", **small_data).variants[0].method == "standard"
    assert plan(tiny_llama, "FP8", tensor_types="mlp=W4A16").variants[0].method == "standard"


def test_a_rule_names_a_scheme_or_only_its_weights(plan, moe):
    rules = ["experts=NVFP4", "o_proj=INT8", "self_attn=fp8_block"]
    w8a8, nvfp4 = plan(moe, "W8A8", "NVFP4A4", tensor_types=rules).variants
    assert [types_of(w8a8, part) for part in ("experts", "o_proj", "q_proj")] == [
        {"NVFP4"},
        {"INT8"},
        {"FP8_BLOCK"},
    ]
    assert types_of(nvfp4, "o_proj") == {"INT8_G128"}
    assert [any("NVFP4A4" in note for note in each.hardware.notes) for each in (w8a8, nvfp4)] == [False, True]


@pytest.mark.parametrize(
    ("variant", "keys", "cause"),
    [
        ("W4A16", {"tensor_types": "q_proj=FP8"}, "fuses .*q_proj.* with .*[kv]_proj.*one scheme"),
        ("NVFP4A16", {"tensor_types": "k_proj=NVFP4A4"}, "one scheme"),
        ("W4A16", {"tensor_types": r"experts\.1\.=W8A16"}, "fuses .*experts"),
        ("W4A16", {"tensor_types": "lm_head=FP8"}, "only what FP8_DYNAMIC cannot quantize"),
        ("W4A16_NVFP4", {"tensor_types": "self_attn=FP8"}, "cannot hold FP8. Its rules give W4A16_NVFP4,"),
        ("Q8_0", {"tensor_types": "attn=W8A8"}, "GGUF has no type W8A8"),
        ("W4A16", {"kv_cache": "int4"}, "'fp8' or 'auto'"),
        ({"type": "Q8_0"} | FOR_VLLM, {}, "Q8_0 is gguf. `container` is for a target size"),
        ({"target_bpw": 3} | FOR_VLLM, {}, "The smallest possible size is"),
        ({"target_bpw": 9} | FOR_VLLM, {"method": "rtn"}, "measures each tensor"),
    ],
)
def test_refusals(plan, moe, variant, keys, cause):
    with pytest.raises(jobs.InputError, match=cause):
        plan(moe, variant, **keys)


def test_what_is_idle_or_unsmoothed_is_said(plan, tiny_llama):
    assert plan(tiny_llama, "Q8_0", kv_cache="fp8", **FOR_VLLM).warnings == [
        "No variant uses `container`, which is for --target-size and --target-bpw.",
        "No variant uses `kv_cache`.",
    ]
    assert "not smoothed" in plan(tiny_llama, "W8A8", method="gptq").warnings[0]


def test_tiles_that_do_not_fit_give_way_to_rows_and_a_ladder_leaves_out_what_does_not_suit(plan, tmp_path):
    (planned,) = plan(make_model(tmp_path / "one", num_key_value_heads=1), "FP8_BLOCK").variants
    assert [types_of(planned, part) for part in ("q_proj", "o_proj", "mlp")] == [
        {"FP8"},
        {"FP8_BLOCK"},
        {"FP8_BLOCK"},
    ]
    narrow = make_model(tmp_path / "narrow", hidden_size=576)
    with pytest.raises(jobs.InputError, match=r"128 columns, not 576.* Use FP8_DYNAMIC"):
        plan(narrow, "FP8_BLOCK")
    ladder = plan(narrow, ladder="vllm")
    assert [each.name for each in ladder.variants] == [
        "W4A16",
        "NVFP4A16",
        "NVFP4A4",
        "W8A16",
        "W8A8",
        "FP8_DYNAMIC",
    ]
    assert types_of(ladder.variants[0]) == {"INT4_G64"}
    assert ladder.warnings[0].startswith("The ladder has no FP8_BLOCK.")
    with pytest.raises(jobs.InputError, match="must have one scheme"):
        plan(narrow, ladder="vllm", tensor_types="q_proj=FP8")
    save_tiny_model("gpt_oss", tmp_path / "oss")
    assert [each.name for each in plan(tmp_path / "oss", ladder="vllm").variants] == ["W4A16"]


def test_a_plan_says_where_each_variant_can_be_served(plan, tmp_path):
    sizes = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128, "intermediate_size": 512}
    model = make_model(tmp_path / "wide", **sizes)
    variants = ["W4A16", {"type": "W4A16", "name": "fine", "group_size": 32}, "W8A8", "FP8_BLOCK", "MXFP4A16"]
    found = [each.hardware for each in plan(model, *variants).variants]
    assert [each.tensor_parallel_sizes[-1] for each in found] == [4, 8, 8, 4, 8]
    assert [(each.gpus[0], each.gpus[-1]) for each in found[2:]] == [
        ("Turing", "Hopper"),
        ("Turing", "Blackwell"),
        ("Ampere", "Blackwell"),
    ]
    experts = (
        plan(make_model(tmp_path / "moe", "qwen3_moe", moe_intermediate_size=128), "W4A16")
        .variants[0]
        .hardware
    )
    assert experts.tensor_parallel_sizes == [1]
    assert experts.notes == ["With --enable-expert-parallel, its groups also allow 2."]
    flags = ["--variant", "W8A8,Q8_0", "--kv-cache", "FP8", "--dry-run", "--store", tmp_path / "store"]
    said = cli("submit", "quantize", "--model", model, *flags).stdout
    assert "W8A8 serves on Ada, Hopper, at tensor-parallel size 1, 2, 4, 8. Its KV cache is FP8." in said
    assert "Q8_0 serves" not in said


def test_a_cache_is_scaled_to_the_folded_model_and_its_rounding_is_measured(model, quantize):
    edit_weights(model, lambda weights: weights["model.layers.1.self_attn.v_proj.weight"][:8].mul_(30))
    plain = {"type": "W8A16", "name": "plain", "kv_cache": "auto"}
    result = quantize(model, "W8A16", plain, kv_cache="fp8", method="awq", calibration_tokens=4096)
    cached, uncached = result.variants
    assert cached.kl_mean > 3 * uncached.kl_mean
    tokens = torch.tensor(bpe_tokenizer().encode(CALIBRATION_TEXT).ids[:4096]).view(-1, 64)
    folded = transformers.AutoModelForCausalLM.from_pretrained(folder_of(uncached), dtype=torch.float32)
    scales = tensors_in(folder_of(cached))
    for number, layer in enumerate(folded(tokens, use_cache=True).past_key_values.layers):
        keys, values = (scales[f"model.layers.{number}.self_attn.{of}_scale"] for of in "kv")
        assert 448 / 16 < layer.keys.abs().max() / keys < 448 / 1.5
        assert 448 / 5 < layer.values.abs().max() / values < 448 / 1.5
    record = manifest_of(result.release).variants[0]
    assert record.kv_cache == "fp8" and "rounding of the KV cache is simulated" in record.quality.method
    assert "W8A16: serves on Ada, Hopper, Blackwell" in Path(result.release, "README.md").read_text()


def test_layers_that_read_one_cache_agree_on_its_scales(quantize, tmp_path):
    save_tiny_model("gemma4_text", model := tmp_path / "shared")
    edit_weights(model, lambda weights: weights["model.layers.2.self_attn.q_norm.weight"].mul_(8))
    result = quantize(model, "FP8", kv_cache="fp8", method="rtn", eval_tokens=0)
    scales = tensors_in(folder_of(result.variants[0]))
    assert "model.layers.2.self_attn.k_proj.weight" not in scales
    for of in "kv":
        assert (
            scales[f"model.layers.0.self_attn.{of}_scale"] == scales[f"model.layers.2.self_attn.{of}_scale"]
        )


def test_a_target_that_the_source_fits_still_gets_a_quantized_checkpoint(plan, tiny_llama):
    assert types_of(plan(tiny_llama, target_bpw=17, **FOR_VLLM).variants[0]) == {"INT8_G128"}


def test_a_cache_that_cannot_be_calibrated_is_refused(plan, tmp_path):
    save_tiny_model("deepseek_v3", tmp_path / "latent")
    for model, cause in (
        (tmp_path / "latent", "caches a latent"),
        (omni_model(tmp_path / "omni"), "not supported"),
    ):
        with pytest.raises(jobs.InputError, match=f"{cause}.* Leave out --kv-cache"):
            plan(model, "FP8", kv_cache="fp8")


def test_int8_activations_gain_from_smoothing(model, quantize):
    def with_outliers(weights):  # The same model, with a few strong inputs to each MLP's last matrix.
        for block in (f"model.layers.{number}.mlp" for number in range(2)):
            weights[f"{block}.up_proj.weight"][::100] *= 32
            weights[f"{block}.down_proj.weight"][:, ::100] /= 32

    edit_weights(model, with_outliers)
    smoothed, plain = quantize(model, "W8A8", {"type": "W8A8", "name": "plain", "method": "gptq"}).variants
    assert smoothed.kl_mean < 0.3 * plain.kl_mean


def test_a_measured_mix_fits_gives_each_module_one_scheme_and_finds_what_matters(moe, plan, quantize):
    (narrowest,) = plan(moe, "W4A16").variants
    size, pinned = int(narrowest.size * 1.12), r"layers\.1\.self_attn\.o_proj=FP8"
    result = quantize(moe, {"target_size": size, "tensor_types": pinned}, "W4A16", **FOR_VLLM)
    mix = manifest_of(result.release).variants[0]
    assert 0.98 * size < mix.size <= size == mix.target_size
    assert mix.quality.kl_mean < 0.8 * result.variants[1].kl_mean
    for block in range(2):
        assert len(types_of(mix, f"{block}.mlp.experts")) == 1
        assert types_of(mix, f"{block}.self_attn.q_proj") == types_of(mix, f"{block}.self_attn.v_proj")
    assert types_of(mix, "1.self_attn.o_proj") == {"FP8"}
    groups = config_of(folder_of(result.variants[0]))["quantization_config"]["config_groups"]
    assert len(groups) == len(types_of(mix)) > 2
