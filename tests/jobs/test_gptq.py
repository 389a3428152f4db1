"""Error feedback in whole jobs."""

import pytest

from benchmarks import llama_cpp as judge
from cluster.errors import InputError
from jobs.policy.mixes import MIXES
from tests.support.models import edit_weights, make_model
from tests.support.runs import cli_json, manifest_of, release_digests


def both_methods(variant):
    return [{"type": variant, "name": method, "method": method} for method in ("gptq", "imatrix")]


@pytest.mark.parametrize(
    "settings", [{"num_hidden_layers": 9}, {"architecture": "gpt2", "tokenizer": "gpt-2"}]
)
def test_it_covers_the_head_and_beats_imatrix(settings, quantize, tmp_path):
    folder = make_model(tmp_path / "model", **settings)
    result = quantize(
        folder, *both_methods("Q3_K_M"), calibration_tokens=4096, shard_windows=32, eval_tokens=1024
    )
    gptq, imatrix = manifest_of(result.release).variants
    methods = {tensor.name: tensor.method for tensor in gptq.tensors}
    assert gptq.method == methods.get("output.weight", methods["token_embd.weight"]) == "gptq"
    assert gptq.size == imatrix.size
    assert gptq.quality.kl_mean < 0.9 * imatrix.quality.kl_mean


def test_bytes_do_not_depend_on_what_else_is_built_or_was_built_before(model, quantize, tmp_path):
    alone = release_digests(quantize(model, "Q4_K_M", eval_tokens=0, store=tmp_path / "alone").release)
    plain = {"type": "Q4_0", "method": "imatrix"}
    quantize(model, plain, eval_tokens=0)
    together = quantize(model, plain, "Q2_K", "Q4_K_M", eval_tokens=0)
    assert alone.items() < release_digests(together.release).items()
    assert cli_json("status", together.job, "--store", tmp_path / "store")["stages"]["export"]["cached"] == 1


def test_one_repeated_token_gives_a_sound_file(model, quantize, tmp_path):
    (tmp_path / "same.txt").write_text(" the" * 2000)
    result = quantize(model, "Q5_K_M", calibration=str(tmp_path / "same.txt"))
    assert result.variants[0].kl_mean < 0.5


def test_each_fallback_is_listed_with_its_reason(model, quantize):
    def starve(weights):
        weights["model.layers.0.input_layernorm.weight"][1:] = 0  # Feedback gains nothing with one column.
        weights["model.layers.1.post_attention_layernorm.weight"][:] = 0

    edit_weights(model, starve)
    (variant,) = manifest_of(quantize(model, "Q5_K_M", method="gptq", eval_tokens=0).release).variants
    reasons = {t.name: " ".join(t.fallbacks) for t in variant.tensors if t.method == "imatrix"}
    for part in ("gate", "up", "down"):
        assert "Hessian could not be factored" in reasons.pop(f"blk.1.ffn_{part}.weight")
    assert reasons and all("imatrix did better than error feedback" in why for why in reasons.values())


def test_an_imatrix_file_cannot_serve_it(model, quantize):
    with pytest.raises(InputError, match="needs calibration text"):
        quantize(model, {"type": "Q4_0", "method": "gptq"}, calibration=None, imatrix="any.gguf")


def test_llama_cpp_runs_every_variant_as_we_measure_it(model, quantize, texts, llama_cpp, tmp_path):
    result = quantize(model, *MIXES)
    files = {variant.name: variant for variant in result.variants}
    judge.perplexity(files["F32"].files[0], texts / "evaluation.txt", 4, 64, tmp_path / "logits")
    for name, variant in files.items():
        theirs = judge.kl_divergence(variant.files[0], tmp_path / "logits", 64)
        assert variant.kl_mean == pytest.approx(theirs.mean, rel=0.15, abs=2e-3), name
