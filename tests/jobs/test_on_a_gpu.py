"""Whole jobs on a CUDA device, beside the same jobs on the CPU."""

import pytest
import torch

from tests.support.models import make_model
from tests.support.runs import cli_json, manifest_of

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA device"),
]
GGUF = [
    "Q4_K_M",
    "NVFP4",
    {"type": "Q4_K_M", "name": "imatrix", "method": "imatrix"},
    {"target_bpw": 5},
]
SAFETENSORS = ["W4A16_ASYM", "NVFP4A4", "FP8_DYNAMIC"]


@pytest.mark.parametrize(
    ("settings", "variants"),
    [
        ({}, GGUF + SAFETENSORS),
        ({"architecture": "qwen3_5_moe_text", "tokenizer": "qwen35"}, GGUF + SAFETENSORS),
        ({"architecture": "gpt2", "tokenizer": "gpt-2"}, GGUF),
    ],
)
def test_every_stage_does_as_well_as_on_the_cpu(settings, variants, quantize, tmp_path, monkeypatch):
    model = make_model(tmp_path / "model", **settings)
    on_cpu = quantize(model, *variants, eval_tokens=2048)
    monkeypatch.setenv("QUANTFLEET_DEVICE", "cuda")
    on_gpu = quantize(model, *variants, eval_tokens=2048)
    stages = cli_json("status", on_gpu.job, "--store", tmp_path / "store")["stages"]
    assert all(stages[stage]["gpu_tasks"] for stage in ("collect", "quantize", "weigh", "evaluate"))
    assert [v.kl_mean for v in on_gpu.variants] == pytest.approx(
        [v.kl_mean for v in on_cpu.variants], rel=0.15
    )


def test_the_model_writes_its_own_text(model, quantize, monkeypatch):
    monkeypatch.setenv("QUANTFLEET_DEVICE", "cuda")
    written = manifest_of(quantize(model, calibration=None, eval_text=None).release)
    assert (written.device, written.evaluation.origin) == ("cuda", "model-written")
