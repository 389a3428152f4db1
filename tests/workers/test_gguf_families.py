"""llama.cpp must compute from our GGUF what transformers computes from the source."""

import shutil

import pytest
import transformers
from gguf import GGUFReader

from benchmarks import llama_cpp as judge
from benchmarks.tiny_models import transformers_perplexity
from jobs import InputError, dry_run, load_recipe
from jobs.planner.plan import make_plan
from jobs.planner.request import pin
from tests.support.checkpoints import tensors_in
from tests.support.models import add_mtp, edit_json, edit_weights, make_model
from tests.support.runs import gguf_bytes, gguf_tensors, gguf_types, manifest_of, release_digests
from tests.support.vocabularies import EVALUATION_TEXT
from workers.containers.gguf.names import stem_of

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0, "original_max_position_embeddings": 32}
MODELS = {
    "llama in shards": {"shard_size": "1MB"},
    "tied, with biases": {
        "tie_word_embeddings": True,
        "attention_bias": True,
        "mlp_bias": True,
        "head_dim": 32,
    },
    "llama 3": {"rope_parameters": LLAMA3_ROPE, "tokenizer": "llama-bpe", "bos": True},
    "linear rope": {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}},
    "sentencepiece, two ranges": {"tokenizer": "sentencepiece", "num_hidden_layers": 9},
    "gpt2": {"architecture": "gpt2", "tokenizer": "gpt-2"},
    "mistral": {"architecture": "mistral", "tokenizer": "tekken"},
    "qwen2, yarn": {"architecture": "qwen2", "tokenizer": "qwen2", "rope_parameters": YARN},
    "granite": {"architecture": "granite"},
    "granite moe": {"architecture": "granitemoe", "tie_word_embeddings": True},
    "smollm3, yarn of its own strength": {
        "architecture": "smollm3",
        "rope_parameters": YARN | {"attention_factor": 1.1},
    },
    "olmo 2": {"architecture": "olmo2"},
    "olmo 3, sliding, yarn": {
        "architecture": "olmo3",
        "rope_parameters": {
            "full_attention": YARN,
            "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
        },
    },
    "qwen3": {"architecture": "qwen3", "tokenizer": "qwen2", "tie_word_embeddings": True},
    "qwen3 moe": {"architecture": "qwen3_moe", "tokenizer": "qwen2"},
    "qwen3.5, nested, with a tower and mtp": {
        "architecture": "qwen3_5_text",
        "tokenizer": "qwen35",
        "tower": True,
    },
    "qwen3.5 moe, with mtp": {"architecture": "qwen3_5_moe_text", "tokenizer": "qwen35"},
}


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_agrees_with_transformers_and_with_our_evaluation(
    name, quantize, texts, llama_cpp, tmp_path
):
    folder = make_model(tmp_path / "model", **MODELS[name])
    if "mtp" in name:
        add_mtp(folder)
    data_free = {"type": "NVFP4", "method": "rtn"}
    result = quantize(folder, "F32", {"type": "Q4_K_M", "method": "awq+gptq"}, data_free, shard_windows=8)
    full, *quantized = manifest_of(result.release).variants
    file, logits = result.variants[0].files[0], tmp_path / "logits"

    tokens = judge.tokenize(file, EVALUATION_TEXT)
    windows = [tokens[start : start + 64] for start in range(0, 256, 64)]
    if MODELS[name].get("tokenizer") in ("llama-bpe", "sentencepiece"):
        windows = [[tokens[0], *window[1:]] for window in windows]
    expected = transformers_perplexity(folder, windows)
    assert judge.perplexity(file, texts / "evaluation.txt", 4, 64, logits) == pytest.approx(
        expected, rel=2e-3
    )
    assert full.quality.source_perplexity == pytest.approx(expected, rel=1e-4)
    assert full.quality.kl_mean < 1e-6
    for variant, summary in zip(quantized, result.variants[1:], strict=True):
        theirs = judge.kl_divergence(summary.files[0], logits, 64)
        assert variant.quality.kl_mean == pytest.approx(theirs.mean, rel=0.08), variant.name

    from_gguf = quantize(file, data_free, name="again", shard_windows=8)
    assert gguf_bytes(from_gguf.variants[0].files[0]) == gguf_bytes(result.variants[2].files[0])
    quality = manifest_of(from_gguf.release).variants[0].quality
    assert quality.source_perplexity == pytest.approx(expected, rel=1e-4)
    assert quality.kl_mean == pytest.approx(quantized[1].quality.kl_mean, rel=1e-3)


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text"])
def test_leaving_out_any_transform_would_show(architecture, quantize, texts, llama_cpp, tmp_path):
    folder = make_model(tmp_path / "model", architecture)
    file, source = quantize(folder, "F32", eval_tokens=0).variants[0].files[0], tensors_in(folder)
    sound = judge.perplexity(file, texts / "evaluation.txt", 4, 64)
    slots = make_plan(pin(load_recipe(model=str(folder)))).variants[0].tensor_map.slots.values()
    transformed = {stem_of(slot.name): slot for slot in slots if slot.transform}
    assert transformed
    for slot in transformed.values():
        broken = shutil.copy(file, tmp_path / "broken.gguf")
        tensor = next(each for each in GGUFReader(broken, "r+").tensors if each.name == slot.name)
        tensor.data[:] = source[slot.spec.name].float().reshape(tensor.data.shape)
        assert judge.perplexity(broken, texts / "evaluation.txt", 4, 64) != pytest.approx(sound, rel=2e-3), (
            slot.name
        )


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


def test_gpt2s_mask_buffers_are_dropped_on_the_record(quantize, tmp_path):
    def as_published(weights):
        for name in list(weights):
            weights[name.removeprefix("transformer.")] = weights.pop(name)
        weights["h.0.attn.bias"] = weights["wte.weight"].clone()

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
        == "awq+gptq"
    )
