"""A tensor that a GGUF holds as several must work in every kind of job."""

import numpy as np
import pytest

from benchmarks import llama_cpp as judge
from tests.support.families import MODELS
from tests.support.models import make_model
from tests.support.runs import manifest_of
from workers.containers.gguf.imatrix import parse_imatrix


@pytest.mark.parametrize("name", ["deepseek v3", "gpt oss"])
def test_imatrices_and_files_pass_both_ways(name, quantize, texts, llama_cpp, tmp_path):
    folder = make_model(tmp_path / "model", **MODELS[name])
    full = quantize(folder, "F32", eval_tokens=0).variants[0].files[0]
    ours = next(
        tmp_path.glob(f"store/**/{quantize(folder, kind='imatrix').release.rpartition('/')[2]}/*.gguf")
    )
    theirs = judge.imatrix(full, texts / "calibration.txt", tmp_path / "theirs.gguf", 8, width=64)
    sums = [parse_imatrix(path.read_bytes(), "").sums for path in (ours, theirs)]
    shared = [key for key in sums[1] if key.endswith(("attn_v_b.weight", "up_exps.weight"))]
    assert shared
    assert [sums[0][key].size for key in shared] == [sums[1][key].size for key in shared]

    peers = judge.quantize(full, tmp_path / "peer.gguf", "Q4_K_M", "--imatrix", ours)
    judge.perplexity(full, texts / "evaluation.txt", 4, 64, tmp_path / "logits")
    expected = judge.kl_divergence(peers, tmp_path / "logits", 64).mean
    assert quantize(folder, kind="eval", gguf=str(peers)).variants[0].kl_mean == pytest.approx(
        expected, rel=0.1
    )

    given = quantize(folder, "Q4_K_M", imatrix=str(theirs), calibration=None)
    methods = {tensor.name: tensor.method for tensor in manifest_of(given.release).variants[0].tensors}
    assert {methods[key] for key in shared} == {"imatrix"}


@pytest.mark.parametrize("name", ["deepseek v3", "gemma 4, shared keys and inputs for each block"])
def test_a_target_size_is_met_beside_a_safetensors_variant(name, quantize, tmp_path):
    folder = make_model(tmp_path / "model", **MODELS[name])
    result = quantize(
        folder,
        {"target_bpw": 6.5, "method": "imatrix"},
        "Q4_K_S",
        {"type": "W4A16", "group_size": 64},
        shard_windows=8,
    )
    measured, fixed, _ = manifest_of(result.release).variants
    assert np.isclose(measured.bits_per_weight, 6.5, atol=0.1)
    assert measured.quality.kl_mean < fixed.quality.kl_mean
