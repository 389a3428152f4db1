"""Makers publish configs and weights in other forms than transformers saves them in now."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from gguf import dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import jobs
from tests.support.checkpoints import tensors_in
from tests.support.families import MODELS
from tests.support.models import edit_json, edit_weights, make_model
from tests.support.runs import gguf_bytes, gguf_tensors, gguf_types, manifest_of, release_digests
from tests.support.vocabularies import write_tokenizer

OLD_YARN = {"type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32}
# For each model, the keys that its makers do not have, and those that they have instead.
SPELLINGS = {
    "gemma 3": (
        ["rope_parameters", "layer_types", "_sliding_window_pattern"],
        {
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            "rope_theta": 2000,
            "rope_local_base_freq": 100,
            "sliding_window_pattern": 2,
        },
    ),
    "gemma 4 unified, keys as values": (
        ["per_layer_config"],
        {"global_head_dim": 64, "num_global_key_value_heads": 1},
    ),
    "deepseek v3": (
        ["rope_parameters", "head_dim", "qk_head_dim", "rope_interleave"],
        {"rope_theta": 500, "rope_scaling": OLD_YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
    ),
    "nemotron 3, latent experts": (
        ["layers_block_type"],
        {"hybrid_override_pattern": "ME*", "num_hidden_layers": 3, "time_step_limit": [0.0, math.inf]},
    ),
    "lfm2": (["layer_types", "intermediate_size"], {"full_attn_idxs": [1], "block_ff_dim": 700}),
    "minimax m2": (["rope_parameters", "partial_rotary_factor"], {"rope_theta": 5000000, "rotary_dim": 16}),
    "qwen3 next": (["layer_types"], {"full_attention_interval": 2}),
    "granite hybrid": (
        ["time_step_limit"],
        {"layer_types": ["mamba", "attention"], "position_embedding_type": "nope"},
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_the_makers_config_gives_the_same_file(name, quantize, tmp_path):
    folder, (absent, instead) = make_model(tmp_path / "model", **MODELS[name]), SPELLINGS[name]
    saved_now = quantize(folder, "BF16", eval_tokens=0)
    config = json.loads((folder / "config.json").read_text())
    assert config.keys() & absent
    (folder / "config.json").write_text(
        json.dumps({k: v for k, v in config.items() if k not in absent} | instead)
    )
    assert release_digests(quantize(folder, "BF16", eval_tokens=0).release) == release_digests(
        saved_now.release
    )


def dropped(result):
    return {each.name: each.reason for each in manifest_of(result.release).source.dropped_tensors}


def test_gemma_4s_unused_keys_are_dropped_on_the_record(quantize, tmp_path):
    folder = make_model(tmp_path / "model", **MODELS["gemma 4, shared keys and inputs for each block"])
    unused = "model.layers.3.self_attn.k_proj.weight"
    edit_weights(folder, lambda weights: weights.update({unused: torch.ones(128, 256)}))
    result = quantize(folder, "Q8_0", eval_tokens=0)
    assert dropped(result) == {unused: "the model does not use it"}
    assert gguf_types(result.variants[0].files[0])["per_layer_model_proj.weight"] == "BF16"


def in_fp8(codes):
    rows, columns = (-(-size // 128) for size in codes.shape)
    scales = 2.0 ** torch.randint(-7, -4, (rows, columns))
    values = codes * scales.kron(torch.ones(128, 128))[: len(codes), : codes.shape[1]]
    return values, {"weight": codes.to(torch.float8_e4m3fn), "weight_scale_inv": scales}


def in_fp8_with_one_scale(codes):
    scale = torch.tensor(2.0**-6, dtype=torch.bfloat16)
    parts = {
        "weight": codes.to(torch.float8_e4m3fn),
        "weight_scale_inv": scale,
        "activation_scale": scale.clone(),
    }
    return codes * scale, parts


def in_int4(codes):
    from compressed_tensors.compressors import pack_to_int32

    scales = 2.0 ** torch.randint(-7, -4, (len(codes), codes.shape[1] // 32))
    return codes * scales.repeat_interleave(32, dim=1), {
        "weight_packed": pack_to_int32(codes.to(torch.int8), 4).contiguous(),
        "weight_scale": scales.bfloat16(),
        "weight_shape": torch.tensor(codes.shape, dtype=torch.int32),
    }


INT4 = {"weights": {"type": "int", "num_bits": 4, "group_size": 32, "symmetric": True}}
QUANTIZED = {
    "deepseek v3": (in_fp8, {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}),
    "ministral 3": (in_fp8_with_one_scale, {"quant_method": "fp8", "weight_block_size": None}),
    "kimi k2": (in_int4, {"quant_method": "compressed-tensors", "config_groups": {"group_0": INT4}}),
}


def with_deepseeks_mtp(weights):
    last = {name: tensor for name, tensor in weights.items() if ".layers.1." in name}
    weights |= {name.replace(".1.", ".2.", 1): tensor.clone() for name, tensor in last.items()}
    weights["model.layers.2.eh_proj.weight"] = torch.ones(256, 512)


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_model_that_is_published_quantized_gives_what_its_values_give(name, quantize, tmp_path):
    settings = MODELS["deepseek v3" if name == "kimi k2" else name]
    plain, source = (make_model(tmp_path / each, **settings) for each in ("plain", "source"))
    (pack, declared), values = QUANTIZED[name], {}

    def quantized(weights):
        for key in [key for key, each in weights.items() if "proj" in key and each.ndim == 2]:
            values[key], parts = pack(torch.randint(-8, 8, weights.pop(key).shape).float())
            weights |= {key.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
        if name == "deepseek v3":
            with_deepseeks_mtp(weights)

    edit_weights(source, quantized)
    edit_weights(plain, lambda weights: weights.update(values))
    edit_json(source / "config.json", quantization_config=declared)
    if name == "kimi k2":
        (source / "tokenizer.json").unlink()
        write_tokenizer(source, "kimi-k2")
        code = {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}
        edit_json(source / "config.json", model_type="kimi_k2", auto_map=code)

    with pytest.raises(jobs.InputError, match="pass --allow-requantize"):
        quantize(source, "Q8_0")
    result, expected = (
        quantize(each, "Q8_0", method="rtn", allow_requantize=True) for each in (source, plain)
    )
    assert gguf_bytes(result.variants[0].files[0]) == gguf_bytes(expected.variants[0].files[0])
    assert 0 < result.variants[0].kl_mean < 0.05
    kind = "INT4" if name == "kimi k2" else "FP8"
    assert f"KL was measured from this {kind} source" in Path(result.release, "README.md").read_text()
    assert ("model.layers.2.eh_proj.weight" in dropped(result)) == (name == "deepseek v3")


@pytest.fixture
def gpt_oss(tmp_path):
    """Any code may be the largest in a block, and some blocks are all zeros. Neither is exact by chance."""

    def in_mxfp4(weights):
        for name in [name for name in weights if name.endswith("_proj")]:
            experts, columns, rows = weights.pop(name).shape
            blocks = (experts, rows, columns // 32)
            codes = (torch.rand(*blocks, 32) * torch.randint(1, 9, (*blocks, 1))).byte()
            codes |= torch.randint(2, codes.shape).byte() << 3
            weights[f"{name}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
            weights[f"{name}_scales"] = torch.randint(116, 123, blocks).byte()

    folder = make_model(tmp_path / "model", "gpt_oss", "gpt-oss")
    edit_weights(folder, in_mxfp4)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return folder


def test_gpt_osss_experts_keep_every_value(gpt_oss, quantize):
    result = quantize(gpt_oss, "F32", "MXFP4_MOE", {"type": "Q4_K_M", "method": "awq+gptq"})
    from_gguf = quantize(result.variants[0].files[0], "Q8_0", name="again", method="rtn")
    source = tensors_in(gpt_oss)
    gate_up, down = (
        convert_moe_packed_tensors(
            *(source[f"model.layers.1.mlp.experts.{name}_proj_{part}"] for part in ("blocks", "scales")),
            dtype=torch.float32,
        ).mT
        for name in ("gate_up", "down")
    )
    for variant in [*result.variants, *from_gguf.variants]:
        ours = gguf_tensors(variant.files[0])
        for stem, expected in {"gate": gate_up[:, ::2], "up": gate_up[:, 1::2], "down": down}.items():
            tensor = ours[f"blk.1.ffn_{stem}_exps.weight"]
            assert tensor.tensor_type.name == "MXFP4"
            np.testing.assert_array_equal(dequantize(tensor.data, tensor.tensor_type), expected)
    assert result.variants[0].kl_mean < 1e-6
    assert any("YaRN's truncate" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    "variant", ["Q2_K", "W4A16", {"type": "Q8_0", "tensor_types": ["exps=Q8_0"]}], ids=str
)
def test_gpt_osss_experts_are_rounded_again_only_on_request(variant, gpt_oss, quantize):
    with pytest.raises(jobs.InputError, match=r"already quantized to MXFP4.*--allow-requantize"):
        quantize(gpt_oss, variant, method="rtn")
    made = manifest_of(quantize(gpt_oss, variant, method="rtn", allow_requantize=True).release).variants[0]
    assert "MXFP4" not in {tensor.type for tensor in made.tensors}
    assert made.quality.kl_mean > 0


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda weights, name: weights.pop(name), "lacks its scales"),
        (lambda weights, name: weights[name].fill_(255), "infinite or NaN"),
    ],
)
def test_damaged_mxfp4_is_refused(damage, cause, gpt_oss, quantize):
    edit_weights(gpt_oss, lambda weights: damage(weights, "model.layers.0.mlp.experts.down_proj_scales"))
    with pytest.raises((jobs.InputError, jobs.JobFailed), match=cause):
        quantize(gpt_oss, "Q8_0")
