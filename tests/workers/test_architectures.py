"""llama.cpp must compute from our GGUF what transformers computes from the source."""

import pytest

from benchmarks import llama_cpp as judge
from tests.support.models import EVALUATION_TEXT, edit_json, edit_weights, make_model, transformers_perplexity
from tests.support.runs import gguf_types, manifest_of

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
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
}


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_agrees_with_transformers_and_with_our_evaluation(
    name, quantize, texts, llama_cpp, tmp_path
):
    folder = make_model(tmp_path / "model", **MODELS[name])
    result = quantize(folder, "F32", "Q4_K_M", "NVFP4")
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
        assert variant.quality.kl_mean == pytest.approx(theirs.mean, rel=0.05), variant.name


def test_old_and_new_rope_settings_give_the_same_file(model, quantize):
    edit_json(model / "config.json", rope_parameters=LLAMA3_ROPE)
    new = quantize(model, "F16", eval_tokens=0)
    scaling = {key: value for key, value in LLAMA3_ROPE.items() if key != "rope_theta"}
    edit_json(model / "config.json", rope_parameters=None, rope_theta=500.0, rope_scaling=scaling)
    old = quantize(model, "F16", eval_tokens=0)
    assert manifest_of(old.release).variants == manifest_of(new.release).variants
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
