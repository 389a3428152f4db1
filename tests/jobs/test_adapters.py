"""LoRA adapters, as peft itself saves and merges them."""

import shutil

import numpy as np
import peft
import pytest
import torch
import transformers

import jobs
from cluster.store import open_store
from tests.support.checkpoints import folder_of, load_gguf
from tests.support.models import edit_json, make_model
from tests.support.runs import DATA_FREE, cli_json, gguf_bytes, gguf_field, gguf_tensors, manifest_of
from tests.support.vocabularies import TEMPLATE, VOCABULARY

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
TOKENS = torch.arange(0, VOCABULARY, 20)[None]


def load(folder, dtype="auto"):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def logits(model):
    with torch.no_grad():
        return torch.nn.Module.float(model).eval()(TOKENS).logits


def train(base, folder, tokens=None, **settings):
    """Saves an adapter with random weights, and returns its model."""
    torch.manual_seed(0)
    model = load(base)
    model.resize_token_embeddings(tokens, mean_resizing=False)
    settings = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | settings
    model = peft.get_peft_model(model, peft.LoraConfig(**settings))
    with torch.no_grad():
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter.add_(torch.randn_like(parameter) * 0.03)
    model.save_pretrained(folder)
    return model


@pytest.fixture
def merged(quantize):
    def run(source):
        result = quantize(source, "F32", "FP8_DYNAMIC", **DATA_FREE)
        return load_gguf(*result.variants), result

    return run


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base") / "tied"
    return make_model(folder, tie_word_embeddings=True, attention_bias=True)


@pytest.fixture(scope="module")
def plain_adapter(tiny_llama, tmp_path_factory):
    train(tiny_llama, folder := tmp_path_factory.mktemp("adapters") / "tuned")
    return folder


@pytest.fixture
def adapter(plain_adapter, tmp_path):
    return shutil.copytree(plain_adapter, tmp_path / "tuned")


KINDS = {
    "plain": {},
    "patterns": {
        "use_rslora": True,
        "rank_pattern": {"q_proj": 2},
        "alpha_pattern": {r"1\.mlp\.up_proj": 40},
    },
    "DoRA": {"use_dora": True},
    "biases": {"target_modules": ["q_proj"], "bias": "all", "lora_bias": True},
    "a trained head": {"modules_to_save": ["lm_head", "norm"]},
    "trained embeddings": {"modules_to_save": ["embed_tokens"]},
    "both, tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "added tokens": {"modules_to_save": ["embed_tokens", "lm_head"], "tokens": VOCABULARY + 32},
}


@pytest.mark.parametrize("kind", KINDS)
def test_logits_are_those_of_pefts_merge(tied, merged, tmp_path, kind):
    theirs = train(tied, tmp_path / "tuned", **KINDS[kind]).merge_and_unload()
    ours, _ = merged(tmp_path / "tuned")
    assert ours.config.tie_word_embeddings == theirs.lm_head.weight.equal(theirs.model.embed_tokens.weight)
    expected = logits(theirs)
    # A few sums fall on the other side of a rounding to bfloat16. For DoRA, peft rounds its norms too.
    torch.testing.assert_close(logits(ours), expected, rtol=0, atol=0.1 if kind == "DoRA" else 0.005)
    assert (expected[..., :VOCABULARY] - logits(load(tied))).abs().max() > 0.5


@pytest.mark.parametrize("modules", [["embed_tokens"], ["lm_head"], ["embed_tokens", "lm_head"]])
def test_tied_tensors_are_parted_as_they_were_in_training(tied, merged, tmp_path, modules):
    """Here peft's merge, which adds each change to both, is not the model that was trained."""
    trained = train(tied, tmp_path / "tuned", target_modules=modules)
    ours, result = merged(tmp_path / "tuned")
    torch.testing.assert_close(logits(ours), logits(trained), rtol=0, atol=0.1)
    assert (logits(trained.merge_and_unload()) - logits(ours)).abs().max() > 0.5
    assert "both are kept" in result.warnings[0]


def test_transposed_matrices_reach_a_gguf(quantize, tmp_path):
    base = make_model(tmp_path / "base", "gpt2", "gpt-2")
    train(base, tmp_path / "tuned", fan_in_fan_out=True).merge_and_unload().save_pretrained(
        tmp_path / "whole"
    )
    shutil.copytree(base, tmp_path / "whole", dirs_exist_ok=True, ignore=shutil.ignore_patterns("model.*"))
    ours, theirs = (
        gguf_tensors(quantize(tmp_path / name, "F32", **DATA_FREE).variants[0].files[0])
        for name in ("tuned", "whole")
    )
    for name, tensor in theirs.items():
        np.testing.assert_allclose(ours[name].data, tensor.data, rtol=2**-7, atol=1e-7)


def test_beside_weights_it_is_merged_into_them_and_is_not_shipped(adapter, model, merged):
    _, alone = merged(adapter)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="./elsewhere")
    shutil.copytree(adapter, model, dirs_exist_ok=True)
    _, beside = merged(model)
    assert gguf_bytes(alone.variants[0].files[0]) == gguf_bytes(beside.variants[0].files[0])
    assert not list(folder_of(beside.variants[1]).glob("adapter*"))
    assert "merged into the weights beside it" in beside.warnings[0]
    source = manifest_of(alone.release).source
    assert (source.id, source.adapter.base, source.weights[-1].path) == (
        "tuned",
        "tiny",
        "adapter_model.safetensors",
    )


def test_its_own_template_counts_and_the_merged_model_is_what_is_measured(adapter, quantize, tiny_llama):
    (adapter / "chat_template.jinja").write_text("Tuned: {{ messages }}")
    tuned, base = (quantize(source, "BF16", "Q8_0", method="imatrix") for source in (adapter, tiny_llama))
    assert gguf_field(tuned.variants[0].files[0], "tokenizer.chat_template") == "Tuned: {{ messages }}"
    ours, theirs = (manifest_of(each.release).variants[0].quality for each in (tuned, base))
    assert ours.kl_mean < 1e-6 and ours.source_perplexity != pytest.approx(theirs.source_perplexity, rel=0.01)


def test_a_template_in_its_settings_outranks_the_bases_file(adapter, model, quantize):
    (model / "chat_template.jinja").write_text("Base: {{ messages }}")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(model))
    shutil.copy(model / "tokenizer_config.json", adapter)
    (variant,) = quantize(adapter, "Q8_0", **DATA_FREE).variants
    assert gguf_field(variant.files[0], "tokenizer.chat_template") == TEMPLATE


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"peft_type": "IA3"}, "of the kind IA3"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights is pissa"),
        ({"target_parameters": ["experts.down_proj"]}, "it sets target_parameters"),
        ({"use_qalora": True}, "it sets use_qalora"),
        ({"lora_alpha": "high"}, "wrong rank or alpha"),
        (
            {"base_model_name_or_path": "./absent"},
            "./absent does not exist.* Correct base_model_name_or_path",
        ),
        ({"base_model_name_or_path": None}, "no Hub id"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(adapter, quantize, settings, cause):
    edit_json(adapter / "adapter_config.json", **settings)
    with pytest.raises(jobs.InputError, match=cause):
        quantize(adapter)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"intermediate_size": 256}, "does not fit model.layers.0.mlp"),
        ({"num_hidden_layers": 1}, "no tensor for"),
    ],
)
def test_another_base_is_refused(adapter, quantize, tmp_path, settings, cause):
    edit_json(
        adapter / "adapter_config.json", base_model_name_or_path=str(make_model(tmp_path / "b", **settings))
    )
    with pytest.raises(jobs.InputError, match=cause):
        quantize(adapter)


def test_it_is_never_repacked_or_unpickled(adapter, tmp_path):
    flags = "--model", adapter, "--store", tmp_path / "store"
    assert "has an adapter" in cli_json("submit", "repack", "--text-only", *flags, exit_code=2)["error"]
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    assert "Pickled" in cli_json("submit", "quantize", *flags, exit_code=2)["error"]


def test_a_remote_adapter_cannot_name_a_folder_of_this_machine(adapter, quantize, s3_uri):
    store = open_store(s3_uri)
    for file in adapter.iterdir():
        store.write(file.name, [file.read_bytes()])
    with pytest.raises(jobs.InputError, match="no Hub id"):
        quantize(s3_uri)
