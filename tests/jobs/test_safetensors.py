"""What a safetensors variant holds, and what it says about itself."""

import json

import numpy as np
import pytest
import torch
import transformers

import jobs
from tests.support.checkpoints import config_of, decoded, folder_of, omni_model, raw, tensors_in
from tests.support.models import add_mtp, edit_json, edit_weights, make_model
from tests.support.runs import gguf_field, gguf_tensors, manifest_of
from tests.support.vllm import plugin_wheel
from tests.support.vocabularies import EVALUATION_TEXT, bpe_tokenizer
from workers.tensors import decode

DATA_FREE = {"calibration": None, "eval_text": None}


@pytest.fixture
def plan(tmp_path):
    def of(model, variant="W4A16", **keys):
        return jobs.dry_run(
            jobs.load_recipe(model=str(model), variants=variant, **keys), store=tmp_path / "store"
        )

    return of


def test_our_evaluation_is_what_compressed_tensors_computes(model, quantize):
    variants = ["W4A16_ASYM", "NVFP4A16", "NVFP4A4", "W4A16", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "MXFP4A16"]
    result = quantize(model, *variants, eval_tokens=1024, shard_windows=16)
    tokens = torch.tensor(bpe_tokenizer().encode(EVALUATION_TEXT).ids[:1024]).view(-1, 64)

    @torch.no_grad()
    def predictions(folder):
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
        loaded(tokens[:1, :2])  # This decompresses it.
        return torch.nn.Module.float(loaded)(tokens).logits[:, 32:-1].log_softmax(-1)

    source = predictions(model)
    for variant in result.variants:
        theirs = (source.exp() * (source - predictions(folder_of(variant)))).sum(-1).mean().item()
        assert variant.kl_mean == pytest.approx(theirs, rel=0.1), variant.name
    assert result.variants[2].kl_mean > 1.5 * result.variants[1].kl_mean
    assert {each.method for each in manifest_of(result.release).variants} == {"standard"}


def test_three_containers_hold_one_nvfp4_encoding_with_one_scale_for_a_fused_group(quantize, tmp_path):
    folder = make_model(tmp_path / "model")
    edit_weights(folder, lambda weights: weights["model.layers.0.mlp.up_proj.weight"].mul_(10))
    result = quantize(folder, "NVFP4", "NVFP4A16", "W4A16_NVFP4", method="gptq", eval_tokens=0)
    gguf, ours, modelopt = result.variants
    blocks = gguf_tensors(gguf.files[0])
    expected = (
        decode(blocks["blk.0.ffn_up.weight"].data.tobytes(), "NVFP4", 256) * blocks["blk.0.ffn_up.scale"].data
    )
    for variant, scale in ((ours, "weight_global_scale"), (modelopt, "weight_scale_2")):
        np.testing.assert_allclose(
            decoded(folder_of(variant))["model.layers.0.mlp.up_proj.weight"], expected, rtol=1e-6
        )
        tensors = tensors_in(folder_of(variant))
        assert (
            tensors[f"model.layers.0.mlp.up_proj.{scale}"] == tensors[f"model.layers.0.mlp.gate_proj.{scale}"]
        )
        assert tensors["model.layers.0.mlp.gate_proj.weight_scale"].float().min() >= 2**-6


def test_an_unknown_architecture_is_quantized_by_its_names_and_all_else_is_carried(quantize, tmp_path):
    source, wheel = omni_model(tmp_path / "omni"), plugin_wheel(tmp_path, "")
    result = quantize(source, "W4A16_NVFP4", attach=str(wheel), split_size="100KB", **DATA_FREE)
    folder, before = folder_of(result.variants[0]), tensors_in(source)
    after, variant = tensors_in(folder), manifest_of(result.release).variants[0]
    quantized = {name.removesuffix(".weight_scale_2") for name in after if name.endswith("weight_scale_2")}
    assert len(quantized) == 4 + 3 + 2 * 3
    assert all(".self_attn." in name or "language_model" in name for name in quantized)
    untouched = [
        name for name in before if name.removesuffix(".weight") not in quantized and "experts" not in name
    ]
    assert [raw(after[name]) for name in untouched] == [raw(before[name]) for name in untouched]
    experts = "model.language_model.layers.0.mlp.experts"
    error = (
        decoded(folder, experts)[f"{experts}.1.up_proj.weight"]
        - before[f"{experts}.gate_up_proj"][1, 64:].float().numpy()
    )
    assert error.std() < 0.12

    ignore = config_of(folder)["quantization_config"]["ignore"]
    assert set(ignore) == {name.removesuffix(".weight") for name in untouched if before[name].ndim > 1}
    assert (
        json.loads((folder / "hf_quant_config.json").read_text())["quantization"]["exclude_modules"] == ignore
    )
    assert (
        json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"].keys() == after.keys()
    )
    assert (folder / wheel.name).read_bytes() == wheel.read_bytes()
    assert {file.path.partition("/")[2] for file in variant.files + variant.side_files} == {
        path.name for path in folder.iterdir()
    }
    assert {"LICENSE", "configuration_omni.py", "preprocessor_config.json", "tokenizer.json"} < {
        path.name for path in folder.iterdir()
    }
    assert {check.name: check.status for check in variant.checks}["evaluation"] == "not run"


def test_what_needs_to_run_an_unknown_architecture_is_refused(plan, tmp_path):
    source = omni_model(tmp_path / "omni")
    for keys in ({"variant": "NVFP4A4"}, {"variant": "NVFP4A16", "method": "gptq"}, {"variant": "Q4_K_M"}):
        with pytest.raises(jobs.InputError, match="'omni', is not supported"):
            plan(source, **keys)


def test_rules_reach_towers_by_name_but_not_by_a_catch_all(plan, tmp_path):
    source, tower = omni_model(tmp_path / "omni"), "model.visual.blocks.0.attn.qkv.weight"

    def type_of_tower(rule):
        planned = plan(source, "NVFP4A16", tensor_types=rule)
        return next(
            tensor.type for tensor in planned.variants[0].tensors if tensor.name == tower
        ), planned.warnings

    assert type_of_tower("visual.*=NVFP4")[0] == "NVFP4"
    kind, warnings = type_of_tower(".*=NVFP4")
    assert kind == "BF16" and "spares 9 protected tensors" in warnings[-1]
    with pytest.raises(jobs.InputError, match=r"matches no tensor. Did you mean model\.visual"):
        type_of_tower("^visual.*=BF16")


def test_a_group_size_that_does_not_fit_is_refused_with_those_that_do(plan, tmp_path):
    with pytest.raises(jobs.InputError, match=r"576 columns.* size 128\. Pass --group-size 32 or 64"):
        plan(make_model(tmp_path / "narrow", hidden_size=576))


def test_names_agree_with_the_declared_class(plan, quantize, tmp_path):
    source = make_model(tmp_path / "vlm", "qwen3_5_text", tower=True)

    def written(*variants):
        result = quantize(source, *variants, eval_tokens=0)
        folders = [folder_of(variant) for variant in result.variants]
        found = [
            (
                config_of(each)["architectures"][0],
                {".".join(name.split(".")[:2]) for name in tensors_in(each)},
                (each / "preprocessor_config.json").exists(),
            )
            for each in folders
        ]
        return found, manifest_of(result.release)

    flat = (
        "Qwen3_5ForCausalLM",
        {"model.layers", "model.embed_tokens", "model.norm", "lm_head.weight"},
        False,
    )
    nested = (
        "Qwen3_5ForConditionalGeneration",
        {"model.language_model", "model.visual", "lm_head.weight"},
        True,
    )
    found, manifest = written("FP8_DYNAMIC", {"type": "FP8_DYNAMIC", "name": "text", "text_only": True})
    assert found == [nested, flat]
    assert all(dropped.name.startswith("model.visual") for dropped in manifest.source.dropped_tensors)

    (source / "preprocessor_config.json").unlink()
    assert "has a tower and no processor files" in plan(source).warnings[0]

    edit_weights(source, lambda weights: [weights.pop(name) for name in list(weights) if "visual" in name])
    found, manifest = written("FP8_DYNAMIC")
    assert found == [flat]
    assert "multimodal config and no tower" in manifest.warnings[0]


def test_tensors_that_the_class_does_not_define_are_copied_or_dropped_on_request(model, plan):
    edit_weights(model, lambda weights: weights.update({"mtp.fc.weight": torch.ones(4, 4)}))
    assert plan(model).variants[0].tensors[-1].name == "mtp.fc.weight"
    assert "without its MTP layer" in plan(model, "Q4_K_M").dropped_tensors["mtp.fc.weight"]
    for variant in ("W4A16", "Q4_K_M"):
        assert plan(model, variant, drop_tensors="^mtp").dropped_tensors == {
            "mtp.fc.weight": "dropped on request"
        }


def test_an_mtp_layer_is_counted_from_its_tensors_and_made_without_data(plan, quantize, tmp_path):
    source = make_model(tmp_path / "model", "qwen3_5_text")
    edit_json(source / "config.json", mtp_num_hidden_layers=1)
    result = quantize(source, "FP8_DYNAMIC", "F16", eval_tokens=0)
    assert "declares an MTP layer that has no tensors" in result.warnings[0]
    assert config_of(folder_of(result.variants[0]))["mtp_num_hidden_layers"] == 0
    assert gguf_field(result.variants[1].files[0], "qwen35.block_count") == 2
    tensors = {tensor.name: tensor for tensor in plan(add_mtp(source), "Q4_K_M").variants[0].tensors}
    assert (tensors["blk.1.ffn_up.weight"].method, tensors["blk.2.ffn_up.weight"].method) == (
        "standard",
        "rtn",
    )
    assert "no forward pass reaches it" in tensors["blk.2.nextn.eh_proj.weight"].fallbacks[0]


def test_a_cold_expert_keeps_its_siblings_format_and_is_reported(quantize, tmp_path):
    def never_the_last(weights):  # Of two opposite rows, one always scores above zero.
        for name in (name for name in weights if name.endswith("mlp.gate.weight")):
            weights[name][2:4], weights[name][4] = -weights[name][:2], 0

    folder = make_model(tmp_path / "model", "qwen3_moe", num_experts=5)
    edit_weights(folder, never_the_last)
    result = quantize(folder, "NVFP4A4", "IQ2_XXS")
    safetensors, gguf = manifest_of(result.release).variants
    assert gguf.calibration.coverage.model_dump() == {"experts": 10, "reached": 8, "fewest_tokens": 0}
    cold = next(
        tensor for tensor in safetensors.tensors if tensor.name.endswith("experts.4.down_proj.weight")
    )
    assert (cold.type, cold.method) == ("NVFP4", "rtn")
    stacked = next(tensor for tensor in gguf.tensors if tensor.name == "blk.0.ffn_up_exps.weight")
    assert f"expert 4: {cold.fallbacks[0]}" in stacked.fallbacks
    scales = {
        t.item()
        for name, t in tensors_in(folder_of(result.variants[0])).items()
        if "0.mlp.experts" in name and "down_proj.input" in name
    }
    assert len(scales) == 1 and 0 < min(scales) < np.inf
