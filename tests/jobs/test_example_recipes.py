"""The recipes in recipes/, on tiny models of their architecture and on the real model's shapes."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

import jobs
from tests.support.checkpoints import config_of, folder_of, raw, tensors_in
from tests.support.models import add_mtp, hollow_model, make_model
from tests.support.runs import gguf_types, manifest_of, release_digests
from tests.support.vocabularies import CALIBRATION_TEXT

SMALL = {"calibration_tokens": 128, "eval_tokens": 64, "window_tokens": 64}


@pytest.fixture
def recipes(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[2] / "recipes", tmp_path / "recipes")
    (folder / "prose.txt").write_text(CALIBRATION_TEXT)
    turns = [{"role": role, "content": CALIBRATION_TEXT[-900:]} for role in ("user", "assistant")]
    (folder / "chats.jsonl").write_text(json.dumps({"messages": turns}))
    return folder


@pytest.fixture
def run(recipes, tmp_path):
    def submit(name, model):
        return jobs.submit(
            jobs.load_recipe(recipes / name, model=str(model), **SMALL), store=tmp_path / "store"
        )

    return submit


def test_the_text_only_awq_release(run, tmp_path):
    result = run("awq-text-flat.yaml", make_model(tmp_path / "model", "qwen3_5_text", tower=True))
    tensors = tensors_in(folder := folder_of(result.variants[0]))
    assert config_of(folder)["architectures"] == ["Qwen3_5ForCausalLM"]
    assert {
        "model.layers.0.mlp.up_proj.weight_zero_point",
        "model.layers.0.linear_attn.out_proj.weight",
    } < tensors.keys()
    assert result.variants[0].kl_mean < 0.1


def test_the_modelopt_release_leaves_its_tower_untouched(run, tmp_path):
    model = add_mtp(make_model(tmp_path / "model", "qwen3_5_text", tower=True))
    before, after = tensors_in(model), tensors_in(folder_of(run("modelopt-w4a16.yaml", model).variants[0]))
    changed = [name for name in before if raw(before[name]) != raw(after[name])]
    assert len(changed) == 2 * 3 + 4
    assert not any(word in name for name in changed for word in ("visual", "mtp", "linear_attn"))


def test_the_three_gguf_variants(run, tmp_path):
    sizes = {"num_hidden_layers": 14, "layer_types": None, "hidden_size": 64, "intermediate_size": 64}
    result = run("nvfp4-gguf.yaml", make_model(tmp_path / "model", "qwen3_5_text", "qwen35", **sizes))
    assert len(set(release_digests(result.release).values())) == 3
    assert [v.calibration and v.calibration.tokens_by_file for v in manifest_of(result.release).variants] == [
        None,
        [128],
        [64, 64],
    ]
    assert gguf_types(result.variants[2].files[0])["blk.13.ffn_down.weight"] == "F16"


def test_the_gguf_recipe_on_the_shapes_of_qwen35_9b(recipes, tmp_path):
    heads = {"num_attention_heads": 16, "num_key_value_heads": 4}
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32, "vocab_size": 248320}
    config = {"model_type": "qwen3_5", "text_config": sizes | heads | {"tie_word_embeddings": False}}
    model = hollow_model(tmp_path / "model", config, "qwen35")

    plan = jobs.dry_run(
        jobs.load_recipe(recipes / "nvfp4-gguf.yaml", model=str(model)), store=tmp_path / "store"
    )
    assert plan.parameters == 8_953_803_264
    for variant in plan.variants:
        counts = Counter(tensor.type for tensor in variant.tensors)
        assert (counts, counts.total()) == ({"F32": 593, "F16": 5, "Q6_K": 1, "BF16": 24, "NVFP4": 196}, 819)
        mebibytes = {kind: sum(t.size for t in variant.tensors if t.type == kind) / 2**20 for kind in counts}
        assert mebibytes == pytest.approx(
            {"F32": 16.1, "F16": 2228, "Q6_K": 795.7, "BF16": 6, "NVFP4": 3627}, abs=0.06
        )
        assert f"{variant.size / 2**30:.2f}" in ("6.52", "6.53")
