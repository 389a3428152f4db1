"""Measured mixes under llama.cpp's names, the ladder of them, and the types under three bits."""

from itertools import pairwise
from pathlib import Path

import pytest

import jobs
from benchmarks import llama_cpp as judge
from jobs.policy.ladder import RUNGS, suitable_rungs
from jobs.policy.mixes import MIXES
from jobs.recipes.nightly import load_nightly
from quantfleet_kernels.formats import FORMATS
from tests.jobs.test_mixes import plan
from tests.support.checkpoints import folder_of
from tests.support.models import make_model
from tests.support.runs import cli, cli_json, gguf_field, gguf_types, manifest_of


def labels(**keys):
    return [variant.label for variant in jobs.load_recipe(model="m", **keys).variants]


def test_a_ladder_fits_its_names_and_falls_at_every_step(model, quantize, llama_cpp, tmp_path):
    result = quantize(model, ladder="gguf", method="gptq")
    rungs = result.variants
    named = plan(model, [rung.name.removeprefix("QF-") for rung in rungs]).variants
    assert 12 <= len(rungs) <= 15
    for rung, fixed in zip(rungs, named, strict=True):
        (file,) = map(Path, rung.files)
        assert file.name == f"tiny-QF-{fixed.name}.gguf"
        assert gguf_field(file, "general.file_type") == MIXES[fixed.name].file_type
        assert 0.98 * fixed.size <= file.stat().st_size <= fixed.size
    assert all(a.size < b.size and a.kl_mean > b.kl_mean for a, b in pairwise(rungs))
    assert "](kl-against-size.png)" in (Path(result.release) / "README.md").read_text()

    # A rung is the same alone, and has nothing left to encode or weigh.
    types = folder_of(rungs[0]) / "tensor-types.txt"
    alone = quantize(model, rungs[0].name.lower(), method="gptq")
    stages = cli_json("status", alone.job, "--store", tmp_path / "store")["stages"]
    assert {name for name, stage in stages.items() if stage["ran"]} == {"publish"}
    (typed,) = plan(model, "Q8_0", tensor_type_file=str(types)).variants
    assert {name: tensor.type for name, tensor in typed.tensors.items()} == gguf_types(rungs[0].files[0])
    assert judge.tokenize(rungs[0].files[0], "the")


def test_only_types_near_the_size_are_encoded(model):
    small, large = (variant.target for variant in plan(model, "QF-IQ2_XXS,QF-Q6_K").variants)
    name = "blk.1.ffn_up.weight"
    assert small.measured[name][0] == "IQ1_S" and "Q5_K" not in small.measured[name]
    assert "Q5_K" in small.options[name]
    assert min(FORMATS[kind].bits for kind in large.options[name]) > 5


def test_a_target_goes_down_to_the_narrowest_type(quantize, tmp_path):
    folder = make_model(tmp_path / "model", intermediate_size=1024)
    (variant,) = manifest_of(
        quantize(folder, target_bpw=1.6, method="imatrix", eval_tokens=0).release
    ).variants
    assert variant.bits_per_weight <= 1.6 and variant.files[0].path.endswith("-1.6bpw-IQ1_S.gguf")


def test_a_ladder_leaves_out_what_does_not_suit_the_model(tmp_path):
    apart = {name: 1.1**-number for number, name in enumerate(RUNGS)}
    assert suitable_rungs(apart, 70 * 10**9) == list(RUNGS)
    assert suitable_rungs(apart, 8 * 10**9) == list(RUNGS[:15])
    narrow = make_model(tmp_path / "model", hidden_size=96, intermediate_size=160)
    assert plan(narrow, None, ladder="GGUF").variants[0].name == "QF-IQ4_XS"
    assert plan(narrow, "QF-IQ1_S", ladder="gguf").variants[0].name == "QF-IQ1_S"


def test_a_name_of_ones_own_still_ends_in_the_tag(model):
    variants = [{"type": "QF-Q4_K_M", "name": "chat"}, {"type": "QF-Q4_K_M", "name": "code-q4_k_m"}]
    names = [variant.files[0].name for variant in plan(model, variants).variants]
    assert names == ["tiny-chat-Q4_K_M.gguf", "tiny-code-q4_k_m.gguf"]


@pytest.mark.parametrize(
    "given", ["iq2_m,qf-q4_k,Q8_0", " IQ2_M , QF-Q4_K_M,Q8_0,", ["IQ2_M,QF-Q4_K", "Q8_0"]]
)
def test_variants_may_be_listed_with_commas(given):
    assert labels(variants=given) == ["IQ2_M", "QF-Q4_K_M", "Q8_0"]


def test_a_ladder_adds_to_variants_and_a_flag_replaces_it(tmp_path):
    (recipe := tmp_path / "recipe.yaml").write_text("model: m\nladder: gguf\nvariants: [qf-q4_k, W4A16]")
    assert len(labels(path=recipe)) == len(RUNGS) + 1
    assert labels(path=recipe, variants="Q8_0") == ["Q8_0"]
    recipe.write_text("models: [a/b]\nladder: gguf\ncalibration_sets: {chat: c.txt, code: d.txt}")
    assert len(load_nightly(str(recipe))[0].variants) == 2 * len(RUNGS)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--ladder", "all"], "The ladders are gguf and vllm"),
        (["--variant", "QF-Q4_KM"], "Did you mean QF-Q4_K_M"),
        (["--variant", "QF-W4A16"], "measured GGUF mixes such as"),
        (["--variant", ","], "unknown variant"),
        (["--ladder", "gguf", "--method", "rtn"], "measures each tensor on calibration text"),
    ],
)
def test_mistakes_are_named(flags, message, model, tmp_path):
    result = cli("submit", "quantize", "--model", model, *flags, "--dry-run", "--store", tmp_path / "store")
    assert result.exit_code == 2 and message in result.stderr


def test_codebooks_are_made_under_every_method_and_warn_without_data(model, quantize):
    methods = ["rtn", "imatrix", "awq", "awq+gptq", "best"]
    result = quantize(
        model, *({"type": "IQ2_XXS", "name": m.replace("+", "-"), "method": m} for m in methods)
    )
    assert [variant.method for variant in manifest_of(result.release).variants] == methods
    kl = dict(zip(methods, (variant.kl_mean for variant in result.variants), strict=True))
    assert max(kl["awq+gptq"], kl["best"]) < min(kl["rtn"], kl["imatrix"])
    assert [warning.split()[0] for warning in result.warnings if "without data" in warning] == ["rtn"]


def test_llama_cpps_gates_pass_every_codebook_mix(model, quantize, with_llama_cpp):
    mixes = [name for name, mix in MIXES.items() if FORMATS[mix.default].codebook]
    required = ["structure", "kl", "runtime", "token_ids", "template", "panel"]
    result = quantize(model, *mixes, method="imatrix", shard_windows=8, gates={"require": required})
    assert (result.status, len(result.variants)) == ("succeeded", 10)
