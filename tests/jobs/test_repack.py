import json
from pathlib import Path

import pytest

from cluster.store.folder import FolderStore
from tests.support.checkpoints import config_of, folder_of, omni_model, raw, tensors_in
from tests.support.models import edit_json, edit_weights, make_model
from tests.support.runs import cli, cli_json, manifest_of, published
from tests.support.vllm import required_vllm

NESTED = "model.language_model."


@pytest.fixture
def repack(tmp_path):
    def run(source, *flags, exit_code=0, store=tmp_path / "store"):
        return cli_json("submit", "repack", "--model", source, "--store", store, *flags, exit_code=exit_code)

    return run


def test_a_quantized_checkpoint_loses_its_tower_and_equals_a_text_only_build(quantize, repack, tmp_path):
    source = make_model(tmp_path / "vlm", "qwen3_5_text", tower=True)
    variants = "W4A16_NVFP4", {"type": "W4A16_NVFP4", "name": "text", "text_only": True}
    nested, flat = map(
        folder_of, quantize(source, *variants, method="rtn", eval_tokens=0, split_size="200KB").variants
    )
    result = repack(nested, "--text-only")
    folder = Path(result["variants"][0]["files"][0]).parent
    assert {name: raw(t) for name, t in tensors_in(folder).items()} == {
        name: raw(t) for name, t in tensors_in(flat).items()
    }
    assert config_of(folder) == config_of(flat)
    assert (folder / "hf_quant_config.json").read_text() == (flat / "hf_quant_config.json").read_text()
    index = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert index.keys() == tensors_in(folder).keys()
    assert set(index.values()) == {path.name for path in folder.glob("*.safetensors")}
    assert cli("releases", "verify", result["release"]).exit_code == 0
    again = repack(nested, "--text-only")
    assert (again["release"], again["is_new"]) == (result["release"], False)


def test_packed_codes_are_counted_as_the_weights_that_they_stand_for(model, quantize, repack):
    mixed = {"type": "W8A16", "tensor_types": ["o_proj=W4A16", "down_proj=W8A8", "gate|up=MXFP4"]}
    made = quantize(model, mixed, method="rtn", eval_tokens=0)
    planned = repack(folder_of(made.variants[0]), "--rename", "model.=other.", "--dry-run")
    assert planned["parameters"] == manifest_of(made.release).source.parameters


def test_a_repack_that_vllm_cannot_load_is_refused(model, repack, monkeypatch):
    edit_weights(
        model, lambda weights: weights.update({f"wrapper.{n}": weights.pop(n) for n in list(weights)})
    )
    unchecked = repack(model, "--rename", "wrapper.=")["release"]
    monkeypatch.setenv("QUANTFLEET_VLLM", str(required_vllm().program))
    checked = repack(model, "--rename", "wrapper.=")["release"]
    before, after = (manifest_of(release).variants[0] for release in (unchecked, checked))
    assert (before.checks[-1].status, after.checks[-1].status) == ("not run", "passed")
    assert after.runtime.kind == "loader check"
    assert "runtime failed" in repack(model, "--rename", "wrapper.=other.", exit_code=3)["error"]


def test_a_rename_reaches_patterns_in_the_ignore_list(repack, s3_uri, tmp_path):
    source = omni_model(tmp_path / "omni")
    ignore = [f"{NESTED}layers.0.mlp.gate", r"re:^model\.language_model\..*attn", "lm_head"]
    edit_json(source / "config.json", quantization_config={"quant_method": "any", "ignore": ignore})
    release = repack(source, "--rename", f"{NESTED}=model.", store=s3_uri)["release"]
    assert cli("releases", "pull", "omni", tmp_path / "pulled", "--store", s3_uri).exit_code == 0
    folder = tmp_path / "pulled/repacked"
    assert config_of(folder)["quantization_config"]["ignore"] == [
        "model.layers.0.mlp.gate",
        r"re:^model\..*attn",
        "lm_head",
    ]
    expected = {name.replace(NESTED, "model."): raw(tensor) for name, tensor in tensors_in(source).items()}
    assert {name: raw(tensor) for name, tensor in tensors_in(folder).items()} == expected
    assert manifest_of(release).variants[0].checks[0].name == "unchanged"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--rename", "mtp.fc=lm_head"], "would both be called lm_head.weight"),
        (["--rename", "visual.=x."], "Did you mean model.visual"),
        (["--drop-tensors", "."], "No tensor would be left"),
        ([], "nothing to change"),
    ],
)
def test_refusals(repack, tmp_path, flags, cause):
    assert cause in repack(omni_model(tmp_path / "omni"), *flags, exit_code=2)["error"]
    assert not (tmp_path / "store").exists()


def test_a_byte_that_changes_on_the_way_is_found(repack, tmp_path, monkeypatch):
    adopt = FolderStore.adopt

    def flipping(store, key, path):
        if key.endswith(".safetensors"):
            data = path.read_bytes()
            path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
        adopt(store, key, path)

    monkeypatch.setattr(FolderStore, "adopt", flipping)
    assert (
        "differs from the source"
        in repack(omni_model(tmp_path / "omni"), "--text-only", exit_code=1)["error"]
    )
    assert published(tmp_path / "store") == []
