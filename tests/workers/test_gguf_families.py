"""llama.cpp must compute from our GGUF what transformers computes from the source."""

import math
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from gguf import GGUFReader

from benchmarks import llama_cpp as judge
from benchmarks.family_table import PAGE, with_table
from benchmarks.tiny_models import load_model, transformers_perplexity
from jobs import InputError, dry_run, load_recipe
from jobs.planner.plan import make_plan
from jobs.planner.request import pin
from tests.support.families import LLAMA3_ROPE, MODELS, YARN
from tests.support.models import add_mtp, edit_json, edit_weights, make_model
from tests.support.runs import gguf_bytes, gguf_tensors, gguf_types, manifest_of, release_digests
from tests.support.vocabularies import EVALUATION_TEXT, VOCABULARY
from workers.containers.gguf.families import FAMILIES, READ_BACK
from workers.containers.gguf.transforms import Share

CLOSE = 0.01
COMPUTED = ("rope_freqs.weight", "rope_factors_short.weight")
TRANSFORMED = [
    *("llama 3", "qwen3.5, nested, with a tower and mtp", "qwen3 next", "gemma 3", "gemma 4 moe", "gpt oss"),
    *("deepseek v3", "nemotron h", "granite hybrid", "phi 4 mini, longrope"),
]
GATES = {"require": ["structure", "kl", "runtime", "token_ids", "panel"]}


def predictions(file, texts, saved):
    """llama.cpp's windows, and its log-probabilities in the second half of each."""
    exact = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")
    sizes = ("-c", 64, "-b", 64, "--chunks", 4)
    text = ("-f", texts / "evaluation.txt", "--no-escape", "--no-warmup")
    judge.run("llama-perplexity", "-m", file, *text, *sizes, *exact, "--kl-divergence-base", saved)
    windows = np.fromfile(saved, "<i4", 256, offset=20).reshape(4, 64)
    rows = np.fromfile(saved, [("step", "<f4"), ("floor", "<f4"), ("codes", "<u2", VOCABULARY)], offset=1044)
    return windows, rows["floor"][:, None] + rows["step"][:, None] * rows["codes"]


def transformers_predictions(folder, windows):
    tokens = torch.tensor(windows).long()
    start = transformers.AutoTokenizer.from_pretrained(folder)("").input_ids
    tokens[:, : len(start)] = torch.tensor(start)  # llama-perplexity puts BOS in place of the first token.
    model = load_model(folder)
    for gelu in (module for module in model.modules() if "GELU" in type(module).__name__):
        gelu.register_forward_pre_hook(
            lambda _, inputs: inputs[0].half().float()
        )  # ggml's is a table of these.
        gelu.register_forward_hook(lambda _, __, outputs: outputs.half().float())
    with torch.no_grad():
        logs = model(input_ids=tokens, use_cache=False).logits[:, 32:-1].log_softmax(-1)
    perplexity = (-logs.gather(2, tokens[:, 33:, None]).mean()).exp().item()
    logs = logs.flatten(0, 1).numpy()
    return np.maximum(logs, logs.max(axis=1, keepdims=True) - 16), perplexity  # So its file is clipped.


def replying_in_text(folder):
    """llama-server refuses a reply that is not UTF-8, and our way around that is slow."""
    decode = transformers.AutoTokenizer.from_pretrained(folder).decode
    partial = [token for token in range(VOCABULARY - 16) if "\ufffd" in decode([token])]

    def damp(weights):
        tables = (name for name, each in weights.items() if each.shape == (VOCABULARY, 256))
        weights[max(tables, key=lambda name: "head" in name)][partial] /= 4

    if (folder / "model.safetensors").exists():
        edit_weights(folder, damp)
    return folder


def test_every_family_has_a_tiny_model():
    assert {each.get("architecture", "llama") for each in MODELS.values()} == FAMILIES.keys()


def test_the_docs_table_is_that_of_the_code():
    assert with_table(page := PAGE.read_text()) == page, "Run python -m benchmarks.family_table"


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_agrees_with_transformers_and_with_our_evaluation(
    name, quantize, texts, with_llama_cpp, tmp_path
):
    folder = replying_in_text(make_model(tmp_path / "model", **MODELS[name]))
    if "mtp" in name:
        add_mtp(folder)
    unrounded = {"type": "F32", "gates": {"skip": ["runtime", "token_ids", "template", "stops", "panel"]}}
    calibrated = {"type": "Q4_K_M", "gates": GATES}, {"type": "NVFP4", "gates": GATES}
    result = quantize(folder, unrounded, *calibrated, shard_windows=8, text_only=True)
    full, *quantized = manifest_of(result.release).variants
    file, logits = result.variants[0].files[0], tmp_path / "logits"

    windows, theirs = predictions(file, texts, logits)
    expected, perplexity = transformers_predictions(folder, windows)
    assert np.abs(theirs - expected).max() < CLOSE
    assert full.quality.source_perplexity == pytest.approx(perplexity, rel=5e-4)
    assert full.quality.kl_mean < 1e-6
    for variant, summary in zip(quantized, result.variants[1:], strict=True):
        theirs = judge.kl_divergence(summary.files[0], logits, 64)
        assert variant.quality.kl_mean == pytest.approx(theirs.mean, rel=0.08), variant.name


@pytest.mark.parametrize("name", [n for n in MODELS if MODELS[n].get("architecture", "llama") in READ_BACK])
def test_a_gguf_source_gives_what_its_checkpoint_gives(name, quantize, tmp_path):
    folder = make_model(tmp_path / "model", **MODELS[name])
    if "mtp" in name:
        add_mtp(folder)
    data_free = {"type": "NVFP4", "method": "rtn"}
    first = quantize(
        folder, {"type": "F32", "gates": {"skip": ["evaluation"]}}, data_free, shard_windows=8, text_only=True
    )
    again = quantize(first.variants[0].files[0], data_free, name="again", shard_windows=8)
    assert gguf_bytes(again.variants[0].files[0]) == gguf_bytes(first.variants[1].files[0])
    ours, expected = (manifest_of(each.release).variants[-1].quality for each in (again, first))
    assert ours.source_perplexity == pytest.approx(expected.source_perplexity, rel=1e-4)
    assert ours.kl_mean == pytest.approx(expected.kl_mean, rel=1e-3)


def test_gemma_3_of_62_blocks_for_which_llama_cpp_assumes_another_scale(quantize, texts, llama_cpp, tmp_path):
    deep = {"num_hidden_layers": 62, "layer_types": ["sliding_attention", "full_attention"] * 31}
    folder = make_model(tmp_path / "model", **MODELS["gemma 3"] | deep, intermediate_size=32)
    file = quantize(folder, "F32", eval_tokens=0).variants[0].files[0]
    windows, theirs = predictions(file, texts, tmp_path / "logits")
    assert np.abs(theirs - transformers_predictions(folder, windows)[0]).max() < CLOSE


def test_files_are_as_newer_builds_of_llama_cpp_need_them(quantize, tmp_path):
    def made(folder, name):
        return quantize(folder, name, method="rtn", eval_tokens=0).variants[0].files[0]

    names = gguf_types(made(add_mtp(make_model(tmp_path / "qwen", "qwen3_5_text")), "NVFP4"))
    (mtp,) = (name.split(".")[1] for name in names if "eh_proj" in name)
    scaled = {name.split(".")[1] for name in names if name.endswith("scale")}
    assert scaled and mtp not in scaled
    fields = GGUFReader(made(make_model(tmp_path / "nemotron", "nemotron_h"), "F16")).fields
    assert {f"nemotron_h.attention.layer_norm{kind}_epsilon" for kind in ("", "_rms")} <= fields.keys()


def untransformed(slot, source):
    """A share is then the rows that come first, or last, as they lie."""
    size, values = math.prod(slot.shape), source.ravel()
    is_first = not isinstance(slot.transform, Share) or slot.transform.spans[0][0] == 0
    return values[:size] if is_first else values[-size:]


@pytest.mark.parametrize("name", TRANSFORMED)
def test_leaving_out_any_transform_would_show(name, quantize, texts, llama_cpp, tmp_path):
    folder = make_model(tmp_path / "model", **MODELS[name] | {"tie_word_embeddings": False})
    file = quantize(folder, "F32", eval_tokens=0, text_only=True).variants[0].files[0]
    file, model = shutil.copy(file, tmp_path / "copy.gguf"), load_model(folder)
    stored = {tensor.name: tensor.data for tensor in GGUFReader(file, "r+").tensors}
    sound = predictions(file, texts, tmp_path / "logits")[1]
    stacks = make_plan(pin(load_recipe(model=str(folder), text_only=True))).variants[0].tensor_map.stacks

    def source(spec):
        if spec.expert is None:
            return model.state_dict()[spec.name].numpy()
        stack = re.sub(r"\.\d+\.gate_up_proj\.", ".gate_up_proj_", spec.name).removesuffix("_weight")
        return model.state_dict()[stack][spec.expert].numpy().T

    left_out = {name: np.ones_like(data) for name, data in stored.items() if name in COMPUTED}
    for name, stack in {re.sub(r"\d+", "", name, count=1): (name, s) for name, s in stacks.items()}.values():
        if stack[0].transform:
            left_out[name] = np.stack([untransformed(slot, source(slot.spec)) for slot in stack])
    # The rest change only a shape, and llama.cpp checks shapes as it loads.
    changed = {name: v for name, v in left_out.items() if not np.array_equal(v.ravel(), stored[name].ravel())}
    assert changed
    for name, values in changed.items():
        right = stored[name].copy()
        stored[name][:] = values.reshape(right.shape)
        assert not np.abs(predictions(file, texts, tmp_path / "logits")[1] - sound).max() < 2 * CLOSE, name
        stored[name][:] = right


@pytest.mark.parametrize("architecture", ["gpt2", "qwen2", "qwen3_5_moe_text"])
def test_folding_awqs_scales_keeps_the_models_function(architecture, quantize, tmp_path):
    def with_outliers(weights):
        for name in (
            name for name in weights if name.endswith(("layernorm.weight", "ln_1.weight", "ln_2.weight"))
        ):
            weights[name][::16] += 4

    folder = make_model(tmp_path / "model", architecture, num_experts_per_tok=4)  # All, so that none flips.
    edit_weights(folder, with_outliers)
    result = quantize(folder, {"type": "Q8_0", "name": "awq", "method": "awq"}, "Q8_0", shard_windows=8)
    folded, plain = (
        gguf_tensors(variant.files[0])["blk.0.attn_norm.weight"].data for variant in result.variants
    )
    assert folded[::16].mean() < 0.8 * plain[::16].mean()
    assert result.variants[0].kl_mean < 1.2 * result.variants[1].kl_mean


def test_old_and_new_rope_settings_give_the_same_file(model, quantize):
    edit_json(model / "config.json", rope_parameters=LLAMA3_ROPE)
    new = quantize(model, "F16", eval_tokens=0)
    scaling = {key: value for key, value in LLAMA3_ROPE.items() if key != "rope_theta"}
    edit_json(model / "config.json", rope_parameters=None, rope_theta=500.0, rope_scaling=scaling)
    old = quantize(model, "F16", eval_tokens=0)
    assert release_digests(old.release) == release_digests(new.release)
    assert "rope_freqs.weight" in gguf_types(old.variants[0].files[0])


@pytest.mark.parametrize("kind", [torch.float32, torch.uint8, torch.bool], ids=str)
def test_mask_buffers_are_dropped_on_the_record(kind, quantize, tmp_path):
    def as_published(weights):
        for name in list(weights):
            weights[name.removeprefix("transformer.")] = weights.pop(name)
        weights["h.0.attn.bias"] = torch.ones(1, 1, 512, 512).tril().to(kind)

    folder = make_model(tmp_path / "model", "gpt2", "gpt-2")
    edit_weights(folder, as_published)
    source = manifest_of(quantize(folder, "F16", eval_tokens=0).release).source
    assert [dropped.name for dropped in source.dropped_tensors] == ["h.0.attn.bias"]


def test_a_sliding_window_that_llama_cpp_ignores_is_calibrated_with_and_warned_of(quantize, tmp_path):
    window = {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1}
    folder = make_model(tmp_path / "model", "qwen2", "qwen2", **window)
    result = quantize(folder, "Q8_0")
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(EVALUATION_TEXT).input_ids
    expected = transformers_perplexity(folder, [tokens[start : start + 64] for start in range(0, 256, 64)])
    assert manifest_of(result.release).variants[0].quality.source_perplexity == pytest.approx(
        expected, rel=1e-4
    )
    assert "differs from the source after 16 tokens" in result.warnings[-1]


@pytest.mark.parametrize(
    ("architecture", "settings", "cause"),
    [
        ("llama", {"rope_parameters": YARN | {"beta_fast": 8}}, "takes YaRN's beta_fast to be 32"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act must be 'silu'"),
        ("smollm3", {"no_rope_layer_interval": 2}, "every fourth block must be without rope"),
        (
            "olmo3",
            {"layer_types": ["full_attention", "sliding_attention"] * 2},
            "every fourth block must have full",
        ),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused_for_gguf_alone(
    architecture, settings, cause, tmp_path
):
    folder = str(make_model(tmp_path / "model", architecture, **settings))
    with pytest.raises(InputError, match=cause):
        dry_run(load_recipe(model=folder), store=tmp_path / "store")
    assert (
        dry_run(load_recipe(model=folder, variants="W4A16"), store=tmp_path / "store").variants[0].method
        == "standard"
    )
