"""Checkpoints as trainers leave them. A release holds the model that transformers makes of each."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import jobs
from benchmarks.tiny_models import save_tiny_model
from jobs.recipes.nightly import load_nightly
from tests.support.checkpoints import folder_of, load_gguf, tensors_in
from tests.support.models import edit_json, edit_weights, make_model
from tests.support.runs import DATA_FREE, cli_json, gguf_bytes, gguf_field, gguf_tensors, manifest_of

TOKENS = torch.arange(0, 600, 20)[None]
EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def logits(folder):
    model, found = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    with torch.no_grad():
        return model.float()(TOKENS).logits, found


def one_row_differs(weights):
    """Where no sample looks, so that only ingest can find it."""
    weights[HEAD] = weights[EMBEDDINGS].clone()
    weights[HEAD][300] += 1


TIED, VALUE_HEAD = {"tie_word_embeddings": True}, {"v_head.summary.weight": torch.ones(1, 256)}
CASES = {
    "a head of its own": (TIED, lambda weights: None, "both are kept"),
    "one trained row": (TIED, one_row_differs, "both are kept"),
    "a copy for a head": (TIED, lambda weights: weights.update({HEAD: weights[EMBEDDINGS].clone()}), None),
    "only the head": (TIED, lambda weights: weights.pop(EMBEDDINGS), None),
    "a value head": ({}, lambda weights: weights.update(VALUE_HEAD), "no place for v_head.summary.weight"),
    "a block too many": ({"num_hidden_layers": 1}, lambda weights: None, "no place for model.layers.1."),
    "an undeclared bias": (
        {},
        lambda weights: weights.update({"model.layers.0.self_attn.o_proj.bias": torch.ones(256)}),
        "no place for model.layers.0.self_attn.o_proj.bias",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_config_that_contradicts_its_tensors(model, quantize, case):
    settings, change, warning = CASES[case]
    edit_json(model / "config.json", **settings)
    edit_weights(model, change)
    result = quantize(model, "FP8_DYNAMIC", "F32", calibration=None, **DATA_FREE)
    folder = folder_of(result.variants[0])
    expected, found = logits(model)
    torch.testing.assert_close(load_gguf(*result.variants[::-1])(TOKENS).logits, expected)
    assert not tensors_in(folder).keys() & found["unexpected_keys"]
    assert [warning in each for each in result.warnings] == ([True] if warning else [])
    assert result.warnings == manifest_of(result.release).warnings
    has_head = not settings.get("tie_word_embeddings") or bool(warning)
    assert ("output.weight" in gguf_tensors(result.variants[1].files[0])) == has_head
    assert (EMBEDDINGS in tensors_in(folder), HEAD in tensors_in(folder)) == (True, has_head)


def test_a_dry_run_sees_a_head_of_its_own(model, tmp_path):
    edit_json(model / "config.json", **TIED)
    plan = jobs.dry_run(jobs.load_recipe(model=str(model), **DATA_FREE), store=tmp_path / "store")
    assert "output.weight" in [tensor.name for tensor in plan.variants[0].tensors]


def test_a_prefix_that_was_added_at_every_save(quantize, tmp_path):
    def nest(weights):
        for name in list(weights):
            deeper = re.sub(r"^model\.language_model\.", "model." + "language_model." * 3, name)
            weights[deeper.replace("model.visual.", "model.language_model.visual.")] = weights.pop(name)

    sound = make_model(tmp_path / "sound", "qwen3_5_text", tower=True)
    edit_weights(nested := shutil.copytree(sound, tmp_path / "nested"), nest)
    variants = "FP8_DYNAMIC", {"type": "FP8_DYNAMIC", "name": "text", "text_only": True}, "Q8_0"
    expected, found = (
        quantize(each, *variants, name="one", **DATA_FREE).variants for each in (sound, nested)
    )
    for ours, theirs in zip(found[:2], expected, strict=False):
        assert tensors_in(folder_of(ours)).keys() == tensors_in(folder_of(theirs)).keys()
    assert gguf_bytes(found[2].files[0]) == gguf_bytes(expected[2].files[0])
    repacked = cli_json("submit", "repack", "--model", nested, "--text-only", "--store", tmp_path / "store")
    assert not any(logits(Path(repacked["variants"][0]["files"][0]).parent)[1].values())


def test_smolvlms_text_model_is_repacked_as_a_checkpoint_that_loads(tmp_path, monkeypatch):
    save_tiny_model("idefics3", source := tmp_path / "smolvlm")
    monkeypatch.setenv("QUANTFLEET_ADDRESS", "http://127.0.0.1:1")  # A local repack needs no cluster.
    result = cli_json("submit", "repack", "--model", source, "--text-only", "--store", tmp_path / "store")
    ours, found = logits(Path(result["variants"][0]["files"][0]).parent)
    whole = transformers.AutoModelForImageTextToText.from_pretrained(source).float()
    torch.testing.assert_close(ours, whole(input_ids=TOKENS).logits)
    assert not any(found.values())


def test_the_conversion_that_a_pickle_is_refused_with_works(model, quantize, tmp_path, monkeypatch):
    expected = gguf_bytes(quantize(model, "F32", **DATA_FREE).variants[0].files[0])
    torch.save(load_file(model / "model.safetensors"), model / "pytorch_model.bin")
    (model / "model.safetensors").rename(model / "older.safetensors")  # transformers would not load it.
    with pytest.raises(jobs.InputError, match="Pickled") as refused:
        quantize(model)
    _, flag, script, *arguments = shlex.split(str(refused.value).splitlines()[-1])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [flag, *arguments])
    exec(script, {})
    assert gguf_bytes(quantize(tmp_path / arguments[1], "F32", **DATA_FREE).variants[0].files[0]) == expected


@pytest.mark.parametrize(
    ("file", "settings", "cause"),
    [
        ("config.json", {"configuration_files": ["config.4.0.0.json"]}, "certain versions"),
        ("tokenizer_config.json", {"fast_tokenizer_files": ["tokenizer.4.0.0.json"]}, "certain versions"),
        ("tokenizer_config.json", {"extra_ids": 10**9}, "extra_ids as 1,000,000,000, over the limit"),
    ],
)
def test_settings_that_cannot_be_followed_are_refused(model, quantize, file, settings, cause):
    edit_json(model / file, **settings)
    with pytest.raises(jobs.InputError, match=cause):
        quantize(model)


def test_the_outer_stop_ids_of_a_multimodal_config_count(quantize, tmp_path):
    (make_model(source := tmp_path / "vlm", "qwen3_5_text", tower=True) / "generation_config.json").unlink()
    edit_json(source / "config.json", eos_token_id=[1, 632])
    gguf, text = quantize(source, "Q8_0", "FP8_DYNAMIC", text_only=True, **DATA_FREE).variants
    assert gguf_field(gguf.files[0], "tokenizer.ggml.eot_token_id") == 632
    for folder in (source, folder_of(text)):
        config = transformers.AutoConfig.from_pretrained(folder)
        assert transformers.GenerationConfig.from_model_config(config).eos_token_id == [1, 632]


def test_a_snapshot_of_the_hubs_cache_is_named_after_its_repository(tiny_llama, tmp_path):
    snapshot = shutil.copytree(tiny_llama, tmp_path / "models--some-owner--My-Model/snapshots" / ("a" * 40))
    plan = jobs.dry_run(jobs.load_recipe(model=f"{snapshot}/", **DATA_FREE), store=tmp_path / "store")
    (tmp_path / "nightly.yaml").write_text(f"models: [{snapshot}]")
    assert plan.name == plan.model == load_nightly(str(tmp_path / "nightly.yaml"))[0].name == "My-Model"
