"""Files that pass between quantfleet and llama.cpp's tools: imatrices, split files, and others' quants."""

import numpy as np
import pytest

import jobs
from benchmarks import llama_cpp as judge
from tests.support.models import make_model
from tests.support.runs import cli_json, gguf_field, gguf_tensors, manifest_of, release_digests
from workers.containers.gguf.imatrix import parse_imatrix


@pytest.fixture
def full(model, quantize, llama_cpp):
    return quantize(model, "F32", eval_tokens=0).variants[0].files[0]


def test_llama_quantize_takes_both_forms_of_our_imatrix(model, quantize, full, tmp_path):
    def weights(*options):
        made = judge.quantize(full, tmp_path / "made.gguf", "Q4_K_M", *options)
        return np.array(gguf_tensors(made)["blk.0.ffn_up.weight"].data)

    plain = weights()
    for file in quantize(model, kind="imatrix").files[:2]:
        assert (weights("--imatrix", file) != plain).any()
        assert gguf_field(tmp_path / "made.gguf", "quantize.imatrix.entries_count") == 2 * 7 + 1


def test_our_own_imatrix_file_gives_the_same_bytes_as_calibrating(model, quantize):
    file = quantize(model, kind="imatrix").files[0]
    given = quantize(model, calibration=None, imatrix=file, eval_tokens=0)
    assert release_digests(given.release) == release_digests(
        quantize(model, method="imatrix", eval_tokens=0).release
    )


def test_we_take_both_forms_of_llama_imatrixs(model, quantize, full, texts, tmp_path):
    importance = []
    for form in ("gguf", "dat"):
        file = judge.imatrix(
            full, texts / "calibration.txt", tmp_path / form, 4, "--output-format", form, width=64
        )
        importance.append(parse_imatrix(file.read_bytes(), form).importance("blk.1.ffn_down.weight"))
        variant = manifest_of(quantize(model, calibration=None, imatrix=str(file)).release).variants[0]
        assert variant.calibration.origin == "imatrix-file"
        assert sum(tensor.method == "imatrix" for tensor in variant.tensors) == 2 * 7
    np.testing.assert_allclose(*importance, rtol=1e-5)
    with pytest.raises(jobs.InputError, match="made for another model"):
        quantize(make_model(tmp_path / "narrow", hidden_size=128), calibration=None, imatrix=str(file))


def test_split_files_load_and_measure_as_the_whole_one(model, quantize, texts, llama_cpp):
    whole, split = (quantize(model, "NVFP4", split_size=size).variants[0] for size in ("1GB", "400KB"))
    assert split.files[0].endswith(f"-00001-of-0000{len(split.files)}.gguf")
    assert len(split.files) > 2
    assert (
        split.kl_mean
        == whole.kl_mean
        == quantize(model, kind="eval", gguf=split.files[1]).variants[0].kl_mean
    )
    first, second = (judge.perplexity(v.files[0], texts / "evaluation.txt", 2, 64) for v in (whole, split))
    assert first == second


def test_eval_measures_someone_elses_file_as_llama_perplexity_does(model, quantize, full, texts, tmp_path):
    theirs = judge.quantize(full, tmp_path / "theirs.gguf", "IQ3_S")
    judge.perplexity(full, texts / "evaluation.txt", 4, 64, tmp_path / "logits")
    ours = quantize(model, kind="eval", gguf=str(theirs)).variants[0]
    assert ours.kl_mean == pytest.approx(judge.kl_divergence(theirs, tmp_path / "logits", 64).mean, rel=0.1)
    for settings, cause in [
        ({"hidden_size": 128}, "against"),
        ({"tokenizer": "gpt-2"}, "vocabularies differ"),
    ]:
        other = make_model(tmp_path / cause, **settings)
        assert (
            cause in cli_json("submit", "eval", theirs, "--model", other, "--dry-run", exit_code=2)["error"]
        )


def test_an_imatrix_is_copied_out_in_the_form_that_its_name_asks_for(model, texts, tmp_path):
    data = [
        "--calibration",
        texts / "calibration.txt",
        "--calibration-tokens",
        64,
        "--store",
        tmp_path / "store",
    ]
    for name in ("out.gguf", "out.DAT"):
        cli_json("submit", "imatrix", "--model", model, *data, "--output", tmp_path / name)
        written = (tmp_path / name).read_bytes()
        assert written.startswith(b"GGUF") == name.endswith("gguf")
        assert len(parse_imatrix(written, name).sums) == 2 * 7 + 1
