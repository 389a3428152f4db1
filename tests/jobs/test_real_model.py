"""SmolLM2-135M-Instruct from the Hub, judged by stock llama.cpp."""

import numpy as np
import pytest
from transformers import AutoTokenizer

import jobs
from benchmarks import llama_cpp as judge
from benchmarks.checkpoints import download_checkpoint
from benchmarks.tiny_models import transformers_perplexity
from tests.support.models import SMOLLM
from tests.support.runs import cli_json, gguf_tensors, gguf_types, manifest_of, release_digests
from tests.support.vocabularies import EVALUATION_TEXT, PROBES

QUANTIZED = ["Q4_K_M", "NVFP4"]
WINDOWS, WIDTH = 2, 128


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("smollm")


@pytest.fixture(scope="module")
def settings(texts, folder):
    # Just enough text, so that our even sampling and llama-imatrix's first chunks are the same tokens.
    tokenizer = AutoTokenizer.from_pretrained(download_checkpoint(SMOLLM)).backend_tokenizer
    ids = tokenizer.encode((texts / "calibration.txt").read_text()).ids
    (folder / "calibration.txt").write_text(tokenizer.decode(ids[: WINDOWS * WIDTH + 20]))
    return {
        "model": SMOLLM,
        "calibration": str(folder / "calibration.txt"),
        "eval_text": str(texts / "evaluation.txt"),
        "calibration_tokens": WINDOWS * WIDTH,
        "eval_tokens": WINDOWS * WIDTH,
        "window_tokens": WIDTH,
    }


@pytest.fixture(scope="module")
def release(llama_cpp, settings, folder):
    recipe = jobs.load_recipe(variants=["BF16", *QUANTIZED], method="imatrix", **settings)
    return jobs.submit(recipe, store=folder / "store")


@pytest.fixture(scope="module")
def files(release):
    return {variant.name: variant.files[0] for variant in release.variants}


@pytest.fixture(scope="module")
def base_perplexity(files, texts, folder):
    return judge.perplexity(files["BF16"], texts / "evaluation.txt", WINDOWS, WIDTH, folder / "logits")


@pytest.mark.parametrize("variant", QUANTIZED)
def test_llama_cpp_answers_a_chat_prompt(files, variant):
    options = [
        "--jinja",
        "--single-turn",
        "--temp",
        0,
        "-n",
        12,
        "-c",
        256,
        "--no-display-prompt",
        "--no-warmup",
    ]
    answer = judge.run(
        "llama-completion", "-m", files[variant], "-p", "What is the capital of France?", *options
    )
    assert "Paris" in answer.stdout


def test_token_ids_equal_the_source_tokenizers(files):
    tokenizer = AutoTokenizer.from_pretrained(download_checkpoint(SMOLLM)).backend_tokenizer
    for probe in [*PROBES, "<|im_start|>user\nhello<|im_end|>"]:
        assert judge.tokenize(files["BF16"], probe) == tokenizer.encode(probe).ids


def test_bf16_perplexity_equals_transformers(files, base_perplexity):
    tokens = np.reshape(judge.tokenize(files["BF16"], EVALUATION_TEXT)[: WINDOWS * WIDTH], (WINDOWS, WIDTH))
    source = download_checkpoint(SMOLLM)
    assert base_perplexity == pytest.approx(transformers_perplexity(source, tokens), rel=0.005)


@pytest.mark.parametrize("name", QUANTIZED)
def test_our_kl_equals_llama_perplexitys(release, files, base_perplexity, folder, name):
    ours = next(variant for variant in release.variants if variant.name == name)
    assert ours.kl_mean == pytest.approx(
        judge.kl_divergence(files[name], folder / "logits", WIDTH).mean, rel=0.1
    )


def test_q4_k_m_has_llama_quantizes_types(files):
    ours = {name: kind for name, kind in gguf_types(files["Q4_K_M"]).items() if kind != "F32"}
    assert ours == judge.quantized_types(files["BF16"], "Q4_K_M")


def test_our_imatrix_equals_llama_imatrixs_with_one_shard_or_many(release, settings, folder):
    full = jobs.submit(jobs.load_recipe(model=SMOLLM, variants="F32", eval_tokens=0), store=folder / "store")
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    text, output = folder / "calibration.txt", folder / "imatrix.gguf"
    theirs = gguf_tensors(
        judge.imatrix(full.variants[0].files[0], text, output, WINDOWS, *exact, width=WIDTH)
    )
    theirs = {name: each for name, each in theirs.items() if name.endswith((".in_sum2", ".counts"))}
    assert len(theirs) == 2 * 7 * 30
    for shard_windows in (WINDOWS, 1):
        recipe = jobs.load_recipe(shard_windows=shard_windows, **settings)
        ours = gguf_tensors(jobs.submit(recipe, kind="imatrix", store=folder / "store").files[0])
        for name, tensor in theirs.items():
            errors = np.abs(ours[name].data.ravel() / tensor.data.ravel() - 1)
            # States pass from one range of blocks to the next as float16, which moves a few columns.
            is_in_first_range = int(name.split(".")[1]) < 6
            assert errors.mean() < 1e-3 and errors.max() < (1e-3 if is_in_first_range else 0.05), name


def test_the_readme_job(release, folder):
    """Inline, and in a store that has the source already."""
    command = ["submit", "quantize", "--model", SMOLLM, "--variant", "Q4_K_M", "--variant", "NVFP4"]
    command += ["--calibration-tokens", 64, "--eval-tokens", 64, "--store", folder / "store"]
    made = cli_json(*command, "--name", "readme")["release"]
    manifest = manifest_of(made)
    assert len(release_digests(made)) == 2
    assert len(manifest.source.revision) == 40
    assert manifest.evaluation.origin == manifest.variants[0].calibration.origin == "model-written"
    assert all(0 < variant.quality.kl_mean < 0.5 for variant in manifest.variants)
