"""The standard and best efforts in whole jobs."""

from pathlib import Path

import pytest
from gguf import GGUFReader

import jobs
from cluster.errors import InputError
from tests.support.families import MODELS
from tests.support.models import hollow_model, make_model
from tests.support.runs import cli_json, manifest_of, release_digests
from tests.support.vocabularies import VOCABULARY

ONE_SHARD = {"calibration_tokens": 2048, "eval_tokens": 512, "shard_windows": 32}


def at_both_efforts(kind, **keys):
    return [
        {"type": kind, "name": f"{kind}-{effort}", "effort": effort, **keys}
        for effort in ("standard", "best")
    ]


def test_best_beats_standard_in_both_containers(quantize, tmp_path):
    variants = at_both_efforts("Q3_K_M") + at_both_efforts("W4A16")
    result = quantize(make_model(tmp_path / "model", num_hidden_layers=3), *variants, **ONE_SHARD)
    made = manifest_of(result.release).variants
    assert [each.method for each in made] == ["standard", "best"] * 2
    for standard, best in (made[:2], made[2:]):
        assert best.size == standard.size
        assert best.quality.kl_mean < 0.93 * standard.quality.kl_mean


def test_best_resumes_and_does_not_depend_on_other_variants(model, quantize, tmp_path):
    best = {"type": "Q4_0", "effort": "best"}
    alone = quantize(model, best, eval_tokens=0, store=tmp_path / "alone")
    first = quantize(model, "Q5_0", best, eval_tokens=0)
    assert release_digests(alone.release).items() < release_digests(first.release).items()
    # Another type for the last matrix leaves the chain before it cached.
    changed = quantize(model, best | {"tensor_types": [r"blk\.1\.ffn_down=Q5_1"]}, eval_tokens=0)
    stages = cli_json("status", changed.job, "--store", tmp_path / "store")["stages"]
    assert (stages["collect"]["ran"], stages["quantize"]["ran"]) == (0, 1)


@pytest.mark.parametrize("architecture", ["gemma4_text", "qwen3_5_moe_text", "deepseek_v3"])
def test_best_serves_unlike_blocks(architecture, quantize, tmp_path):
    settings = next(each for each in MODELS.values() if each.get("architecture") == architecture)
    folder = make_model(tmp_path / "model", **settings)
    standard, best = quantize(folder, *at_both_efforts("Q4_0"), shard_windows=8).variants
    assert best.kl_mean != standard.kl_mean and best.kl_mean < 1.15 * standard.kl_mean


def test_a_target_size_is_measured_as_standard_and_then_solved_in_order(model, quantize, tmp_path):
    keys = {"target_bpw": 4, "calibration_tokens": 1024, "shard_windows": 16}
    standard, best = (quantize(model, effort=effort, **keys) for effort in ("standard", "best"))
    assert cli_json("status", best.job, "--store", tmp_path / "store")["stages"]["weigh"]["ran"] == 0
    assert best.variants[0].size == standard.variants[0].size
    assert best.variants[0].kl_mean < standard.variants[0].kl_mean


def test_gguf_variants_share_their_scales_and_eight_bits_keeps_the_sources_norms(model, quantize, tmp_path):
    def norms(variant):
        return {t.name: t.data.tobytes() for t in GGUFReader(variant.files[0]).tensors if "norm" in t.name}

    result = quantize(model, "Q2_K", "Q5_0", "Q8_0", "F32", eval_tokens=0)
    small, large, eight, source = map(norms, result.variants)
    assert "no LoRA adapter" in Path(result.release, "README.md").read_text()
    assert small == large != source == eight


@pytest.mark.parametrize(
    ("keys", "methods"),
    [
        ({}, ["standard", "standard", "rtn"]),
        ({"effort": "Best"}, ["best"] * 3),
        ({"method": "gptq"}, ["gptq"] * 3),
    ],
)
def test_an_effort_is_the_method_of_whatever_uses_data(keys, methods, model, tmp_path):
    recipe = jobs.load_recipe(model=str(model), variants=["Q4_0", "W4A16", "FP8_DYNAMIC"], **keys)
    assert [each.method for each in jobs.dry_run(recipe, store=tmp_path / "store").variants] == methods


def test_a_variant_and_a_flag_each_override_the_recipe(tmp_path):
    (path := tmp_path / "recipe.yaml").write_text(
        "method: gptq\nvariants: [Q4_0, {type: Q5_0, effort: standard}]"
    )
    for flags, methods in (({}, ["gptq", "standard"]), ({"effort": "best"}, ["best", "standard"])):
        recipe = jobs.load_recipe(path, model="any", **flags)
        assert [recipe.settled(each).method for each in recipe.variants] == methods


def test_only_the_best_effort_replaces_a_recipes_imatrix(tmp_path):
    (path := tmp_path / "recipe.yaml").write_text("imatrix: /given.gguf")
    kept = [jobs.load_recipe(path, model="any", effort=each).imatrix for each in ("standard", "best")]
    assert kept == ["/given.gguf", None]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"effort": "most"}, "'standard' or 'best'"),
        ({"effort": "best", "method": "rtn"}, "the effort best chooses the method"),
        ({"effort": "best", "imatrix": "any.gguf"}, "cannot serve the method best"),
    ],
)
def test_an_effort_that_cannot_be_made_is_refused(keys, cause):
    with pytest.raises(InputError, match=cause):
        jobs.load_recipe(model="any", **keys)


@pytest.mark.parametrize(
    ("settings", "keys", "tokens"),
    [
        ({}, {}, 16384),
        ({"intermediate_size": 8192}, {}, 65536),
        ({"intermediate_size": 8192}, {"method": "gptq"}, 16384),
        ({"intermediate_size": 8192}, {"calibration_tokens": 16384}, 16384),
        ({"intermediate_size": 65536}, {}, 262144),
        ({"model_type": "granitemoe", "num_local_experts": 32, "num_experts_per_tok": 2}, {}, 65536),
    ],
)
def test_calibration_grows_with_width_and_experts_unless_it_is_given(settings, keys, tokens, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = {"model_type": "llama", "vocab_size": VOCABULARY, "num_key_value_heads": 4} | sizes | settings
    recipe = jobs.load_recipe(model=str(hollow_model(tmp_path / "model", config)), eval_tokens=0, **keys)
    assert f" {tokens // 512} windows" in jobs.dry_run(recipe, store=tmp_path / "store").data[0]
