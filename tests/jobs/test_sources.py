"""Sources other than a folder of floats: GGUF files, and models that are quantized already."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch

import jobs
from benchmarks import llama_cpp as judge
from tests.support.checkpoints import decoded, folder_of
from tests.support.models import add_mtp, edit_json, edit_weights, make_model
from tests.support.runs import gguf_bytes, gguf_field, gguf_tensors, manifest_of, process
from tests.support.vocabularies import CALIBRATION_TEXT
from workers.containers.gguf.header import pack_header
from workers.containers.gguf.imatrix import parse_imatrix

QUICK = {"eval_tokens": 0, "shard_windows": 8}


def test_a_split_gguf_calibrates_to_the_same_tensors_and_a_projector_rides_along(model, quantize, tmp_path):
    first = quantize(model, "BF16", "Q4_K_M", split_size="1MB", **QUICK)
    parts, projector = first.variants[0].files, tmp_path / "mmproj-F16.gguf"
    projector.write_bytes(pack_header({"general.architecture": "clip", "general.type": "mmproj"}, []))
    with pytest.raises(jobs.InputError, match="is no projector: its architecture is llama"):
        quantize(model, mmproj=parts[0])
    assert len(parts) > 2
    second = quantize(parts[1], "Q4_K_M", mmproj=str(projector), **QUICK)
    expected = {name: data for file in first.variants[1].files for name, data in gguf_bytes(file).items()}
    assert gguf_bytes(second.variants[0].files[0]) == expected
    assert gguf_field(second.variants[0].files[0], "general.file_type") == 15
    assert manifest_of(second.release).name == "tiny"
    assert (folder_of(second.variants[0]) / "mmproj-F16.gguf").read_bytes() == Path(projector).read_bytes()
    with pytest.raises(jobs.InputError, match="which a GGUF lacks"):
        quantize(parts[0], "W4A16")


def test_any_architecture_works_with_an_imatrix_or_without_data(quantize, texts, llama_cpp, tmp_path):
    source = make_model(tmp_path / "moe", "qwen3_moe")
    known = quantize(source, "F32", {"type": "Q4_K_M", "method": "imatrix"}, **QUICK)
    full, imatrix = known.variants[0].files[0], quantize(source, kind="imatrix", **QUICK).files[0]
    (unknown := tmp_path / "unknown.gguf").write_bytes(
        Path(full).read_bytes().replace(b"qwen3moe", b"other999")
    )
    with pytest.raises(jobs.InputError, match=r"'other999', is not supported.* --imatrix or --method rtn"):
        quantize(unknown)
    result = quantize(
        unknown, "Q4_K_M", {"type": "NVFP4", "method": "rtn"}, calibration=None, imatrix=imatrix
    )
    assert gguf_bytes(result.variants[0].files[0]) == gguf_bytes(known.variants[1].files[0])
    assert not any(name.endswith("scale") for name in gguf_tensors(result.variants[1].files[0]))
    assert result.variants[0].kl_mean is None

    (text := tmp_path / "short.txt").write_text((texts / "calibration.txt").read_text()[:1000])
    ours = parse_imatrix(
        Path(quantize(source, kind="imatrix", calibration=str(text)).files[0]).read_bytes(), ""
    )
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    theirs = parse_imatrix(
        judge.imatrix(full, text, tmp_path / "theirs", 99, *exact, width=64).read_bytes(), ""
    )
    for name in ("blk.1.ffn_up_exps.weight", "blk.1.ffn_down_exps.weight"):
        np.testing.assert_array_equal(ours.counts[name], theirs.counts[name])
        np.testing.assert_allclose(ours.sums[name], theirs.sums[name], rtol=2e-3)


def test_a_quantized_source_is_refused_unless_allowed_and_then_decoded_rightly(model, quantize):
    made = quantize(
        model, "NVFP4", "W4A16_ASYM", "W4A16_NVFP4", "FP8_DYNAMIC", "MXFP4A16", method="rtn", eval_tokens=0
    )
    name = "model.layers.1.mlp.down_proj.weight"
    for variant in made.variants:
        source = variant.files[0] if variant.name == "NVFP4" else folder_of(variant)
        with pytest.raises(jobs.InputError, match=r"already quantized .* --allow-requantize"):
            quantize(source, "F32")
        result = quantize(source, "F32", allow_requantize=True, eval_tokens=64)
        same_weights = made.variants[2] if variant.name == "NVFP4" else variant
        ours = gguf_tensors(result.variants[0].files[0])["blk.1.ffn_down.weight"].data
        np.testing.assert_allclose(ours, decoded(folder_of(same_weights))[name], rtol=1e-6)
        assert manifest_of(result.release).source.is_quantized
        kind = {"W4A16_ASYM": "INT4", "FP8_DYNAMIC": "FP8", "MXFP4A16": "MXFP4"}.get(variant.name, "NVFP4")
        said = f"KL was measured from this .*{kind}.* source, and not from the original weights"
        assert re.search(said, Path(result.release, "README.md").read_text())


def test_block_fp8_has_partial_tiles_at_its_edges(quantize, tmp_path):
    source, expected = make_model(tmp_path / "fp8", intermediate_size=320), {}

    def to_blocks(weights):
        for name in [name for name in weights if "mlp" in name]:
            rows, columns = weights[name].shape
            scales = torch.rand(-(-rows // 128), -(-columns // 128)) + 0.5
            weights[name], weights[f"{name}_scale_inv"] = weights[name].to(torch.float8_e4m3fn), scales
            expected[name] = weights[name].float() * scales.kron(torch.ones(128, 128))[:rows, :columns]

    edit_weights(source, to_blocks)
    edit_json(
        source / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]}
    )
    ours = gguf_tensors(quantize(source, "F32", allow_requantize=True, eval_tokens=0).variants[0].files[0])
    for kind in ("up", "down"):
        np.testing.assert_array_equal(
            ours[f"blk.1.ffn_{kind}.weight"].data, expected[f"model.layers.1.mlp.{kind}_proj.weight"]
        )
    edit_json(
        source / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [112, 128]}
    )
    with pytest.raises(jobs.InputError, match="cannot decode this kind"):
        quantize(source, "F32", allow_requantize=True)


@pytest.mark.parametrize(
    ("method", "name", "dtype"),
    [
        ("gptq", "up_proj.qweight", torch.int32),
        (None, "up_proj.qweight", torch.int32),
        ("fp8", "experts.down_proj", torch.float8_e4m3fn),
    ],
)
def test_a_kind_that_we_cannot_decode_is_refused_even_so(model, quantize, method, name, dtype):
    edit_json(model / "config.json", quantization_config=method and {"quant_method": method})
    edit_weights(
        model,
        lambda weights: weights.update({f"model.layers.0.mlp.{name}": torch.ones(2, 2).to(dtype)}),
    )
    with pytest.raises(jobs.InputError, match="cannot decode this kind"):
        quantize(model, allow_requantize=True)


def test_a_ggufs_mtp_layer_can_be_dropped(quantize, texts, llama_cpp, tmp_path):
    full = (
        quantize(add_mtp(make_model(tmp_path / "model", "qwen3_5_text")), "F32", **QUICK).variants[0].files[0]
    )
    less = quantize(full, "F32", name="less", drop_tensors=r"^blk\.2\.", **QUICK).variants[0].files[0]
    assert gguf_field(less, "qwen35.block_count") == 2
    assert len({judge.perplexity(file, texts / "evaluation.txt", 2, 64) for file in (full, less)}) == 1


class DataSetHub(BaseHTTPRequestHandler):
    def do_GET(self):
        bodies = {
            "/api/datasets/owner/data/revision/v1": json.dumps({"id": "owner/data", "sha": "a" * 40}),
            f"/datasets/owner/data/resolve/{'a' * 40}/part/rows.jsonl": json.dumps(
                {"text": CALIBRATION_TEXT}
            ),
        }
        data = bodies.get(self.path, "").encode()
        self.send_response(200 if data else 404)
        for name, value in {"Content-Length": len(data), "ETag": '"rows"', "X-Repo-Commit": "a" * 40}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def test_a_file_of_a_hub_data_set_calibrates(tiny_llama, tmp_path):
    data = ["--calibration", "hf://datasets/owner/data@v1/part/rows.jsonl", "--calibration-tokens", 1024]
    with HTTPServer(("127.0.0.1", 0), DataSetHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "hub")}
        result = process(
            "submit", "quantize", "--model", tiny_llama, *data, "--dry-run", env=env, cwd=tmp_path
        )
        hub.shutdown()
    assert "calibration: 2 windows of 512 tokens from rows.jsonl" in result.stdout, result.stderr
