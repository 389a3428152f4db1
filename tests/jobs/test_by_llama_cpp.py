"""A family that we do not export: llama.cpp's script converts it, and its programs calibrate and measure."""

import json
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import torch
import transformers
from gguf import GGUFReader

import jobs
from benchmarks import llama_cpp as judge
from cluster.documents import sha256_hex
from jobs.planner.plan import make_plan
from jobs.planner.request import pin
from tests.conftest import required_tool
from tests.support.models import edit_json, make_model
from tests.support.runs import cli_json, gguf_bytes, manifest_of
from tests.support.vocabularies import TEMPLATE, VOCABULARY, write_tokenizer
from workers.containers.gguf.families import FAMILIES
from workers.containers.gguf.imatrix import parse_imatrix
from workers.model.by_name import spec_from_gguf_name
from workers.model.specs import Role
from workers.stages.llama_evaluate import pooled
from workers.tensors import TensorEntry

SCRIPT = "QUANTFLEET_CONVERT_HF_TO_GGUF"


@pytest.fixture(scope="module")
def gemma2(tmp_path_factory):
    """The script knows byte-level tokenizers by their hashes, so a tiny one must be SentencePiece."""
    folder = tmp_path_factory.mktemp("gemma2") / "tiny"
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 64}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "query_pre_attn_scalar": 64}
    config = transformers.Gemma2Config(
        vocab_size=VOCABULARY, initializer_range=0.08, bos_token_id=1, eos_token_id=2, **sizes, **heads
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).to(torch.bfloat16).save_pretrained(folder)
    write_tokenizer(folder, "sentencepiece")
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Shared, since the script takes seconds to start."""
    return tmp_path_factory.mktemp("by-llama-cpp") / "store"


@pytest.fixture
def tools(with_llama_cpp, monkeypatch):
    monkeypatch.setenv(SCRIPT, str(required_tool("convert_hf_to_gguf.py")))


@pytest.fixture
def converted(tools, gemma2, quantize, store):
    """The script's tensors, in a file."""
    return Path(quantize(gemma2, "BF16", store=store, name="floats", eval_tokens=0).variants[0].files[0])


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Puts a few lines in the place of the script."""
    monkeypatch.setenv(SCRIPT, str(path := tmp_path / "convert_hf_to_gguf.py"))
    path.write_text("")
    return path


def dry_run(model, store, *variants, **keys):
    return jobs.dry_run(jobs.load_recipe(model=str(model), variants=variants or None, **keys), store=store)


def test_from_safetensors_to_a_calibrated_measured_gated_release(
    tools, gemma2, quantize, store, texts, converted
):
    result = quantize(gemma2, "Q4_K_M", store=store, gates={"require": ["kl", "runtime"]})
    manifest, file = manifest_of(result.release), Path(result.variants[0].files[0])
    (variant,), source = manifest.variants, manifest.source
    passed = {check.name for check in variant.checks if check.status == "passed"}
    assert passed >= {"structure", "evaluation", "kl", "runtime"}
    assert {t.method for t in variant.tensors if t.name.startswith("blk") and t.method} == {"imatrix"}

    assert [each.sha256 for each in source.weights] == [
        sha256_hex((gemma2 / "model.safetensors").read_bytes())
    ]
    assert source.conversion.tools["transformers"] == transformers.__version__
    version = variant.runtime.version
    assert variant.calibration.read_by == f"llama-imatrix of llama.cpp {version}"
    assert manifest.evaluation.read_by == f"llama-perplexity of llama.cpp {version}"
    card = Path(result.release, "README.md").read_text()
    for said in (
        source.conversion.script_sha256[:12],
        variant.calibration.read_by,
        manifest.evaluation.read_by,
    ):
        assert said in card
    assert str(store.parent) not in card + manifest.model_dump_json()

    logits = store.parent / "logits"
    perplexity = judge.perplexity(converted, texts / "evaluation.txt", 4, 64, logits)
    by_hand, quality = judge.kl_divergence(file, logits, 64), variant.quality
    assert (quality.kl_mean, quality.kl_mean_error) == pytest.approx((by_hand.mean, by_hand.error), abs=1e-5)
    assert quality.source_perplexity == pytest.approx(perplexity, rel=1e-3)
    assert quality.positions == 4 * 31 and 0 < quality.kl_median < quality.kl_p99
    without_data = quantize(converted, "Q4_K_M", store=store, name="rtn", method="rtn").variants[0]
    assert quality.kl_mean < without_data.kl_mean

    again = quantize(gemma2, "Q4_K_M", store=store, gates={"require": ["kl", "runtime"]})
    assert (again.release, again.tasks.ran) == (result.release, 0)
    judged = quantize(gemma2, store=store, kind="eval", gguf=str(file))
    assert judged.variants[0].kl_mean == quality.kl_mean


def test_the_merged_imatrix_is_that_of_one_run(gemma2, converted, quantize, store, texts, tmp_path):
    (text := tmp_path / "text.txt").write_text((texts / "calibration.txt").read_text()[:1200])
    count = len(judge.tokenize(converted, text.read_text())) // 64
    keys = {"calibration": str(text), "calibration_tokens": 4096}
    made = Path(quantize(gemma2, store=store, kind="imatrix", **keys).files[0])
    whole = judge.imatrix(converted, text, tmp_path / "whole.gguf", count, "--process-output", width=64)
    ours, theirs = (parse_imatrix(path.read_bytes(), "") for path in (made, whole))
    assert ours.chunk_count == theirs.chunk_count == count > 4 and ours.sums.keys() == theirs.sums.keys()
    for name in theirs.sums:
        np.testing.assert_allclose(ours.sums[name], theirs.sums[name], rtol=1e-5)
        assert ours.counts[name] == theirs.counts[name]


def test_each_expert_gets_its_own_row_of_the_imatrix(tools, quantize, tmp_path, monkeypatch):
    floats = quantize(make_model(tmp_path / "moe", "qwen3_moe"), "F16", eval_tokens=0).variants[0].files[0]
    monkeypatch.delitem(FAMILIES, "qwen3_moe")
    made = quantize(floats, kind="imatrix").files[0]
    calibrated = quantize(floats, "Q4_K_S", eval_tokens=0)
    given = quantize(floats, "Q4_K_S", eval_tokens=0, calibration=None, imatrix=made)
    assert gguf_bytes(calibrated.variants[0].files[0]) == gguf_bytes(given.variants[0].files[0])
    record = manifest_of(calibrated.release).variants[0].calibration
    assert "llama-imatrix" in record.read_by and (record.coverage.experts, record.coverage.reached) == (8, 8)


def test_llama_cpp_writes_the_text_where_none_is_given(converted, quantize, store):
    keys = {
        "store": store,
        "name": "written",
        "calibration": None,
        "eval_text": None,
        "calibration_tokens": 128,
    }
    manifest = manifest_of((result := quantize(converted, **keys)).release)
    records = manifest.variants[0].calibration, manifest.evaluation
    assert [(each.origin, each.tokens) for each in records] == [
        ("model-written", 128),
        ("model-written", 256),
    ]
    assert manifest.source.conversion is None and result.variants[0].gates["kl"] == "passed"
    assert quantize(converted, **keys).tasks.ran == 0


def test_runs_of_llama_perplexity_are_pooled_without_percentiles(converted, quantize, store, monkeypatch):
    def quality(name):
        result = quantize(converted, "Q4_0", store=store, name=name, method="rtn", eval_tokens=384)
        return manifest_of(result.release).variants[0].quality, Path(result.release)

    whole, _ = quality("whole")
    monkeypatch.setattr("jobs.graphs.llama_cpp.LOGITS_IN_A_RUN", 2 * 31 * 650 * 4)
    in_parts, release = quality("pooled")
    assert (in_parts.positions, in_parts.kl_median, in_parts.kl_p99) == (whole.positions, None, None)
    assert "not given" in (release / "BENCHMARKS.md").read_text()
    assert in_parts.kl_mean == pytest.approx(
        whole.kl_mean, rel=0.15
    )  # The second run starts near a window's edge.


def test_each_text_is_measured_in_long_windows(converted, quantize, store, texts):
    files = [str(texts / name) for name in ("evaluation.txt", "calibration.txt")]
    keys = {"eval_text": files, "eval_tokens": 640, "eval_window_tokens": 640}  # More than one batch.
    (judged,) = quantize(converted, store=store, kind="eval", gguf=str(converted), **keys).variants
    assert [(each.name, each.window_tokens) for each in judged.texts] == [(Path(f).name, 640) for f in files]
    assert all(each.kl_mean < 1e-3 for each in judged.texts)


def test_pooling_gives_the_mean_and_error_of_all_positions():
    runs = np.split(values := np.sort(np.random.default_rng(0).exponential(size=100)), [20, 70])
    figures = np.array([(len(run), run.mean(), scipy.stats.sem(run)) for run in runs])
    assert pooled(*figures.T) == pytest.approx((values.mean(), scipy.stats.sem(values)))


def test_a_file_whose_logits_are_not_finite_is_measured_as_ruined(converted, quantize, store, tmp_path):
    ruined = Path(shutil.copy(converted, tmp_path))
    next(t for t in GGUFReader(ruined, "r+").tensors if t.name == "output_norm.weight").data[0] = np.nan
    assert quantize(converted, store=store, kind="eval", gguf=str(ruined)).variants[0].kl_mean >= 1000


def test_chats_are_rendered_by_the_files_own_template(converted, quantize, store, texts, tmp_path):
    lines = (texts / "calibration.txt").read_text().split("\n\n")[:20]
    rows = (json.dumps({"messages": [{"role": "user", "content": line}]}) for line in lines)
    (chats := tmp_path / "chats.jsonl").write_text("\n".join(rows))
    plan = make_plan(
        pin(
            jobs.load_recipe(
                model=str(converted), calibration=str(chats), eval_text=str(chats), window_tokens=64
            )
        )
    )
    assert plan.calibrations[0].texts[0].startswith(f"<|im_start|>user\n{lines[0]}<|im_end|>".encode())
    assert "llama-perplexity reads the special tokens in chats.jsonl as plain text." in plan.warnings


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"method": "gptq"}, "Pass --method imatrix"), ({"target_bpw": 5}, "Choose a fixed mix")],
)
def test_what_an_imatrix_cannot_give_is_refused(converted, store, keys, message):
    with pytest.raises(jobs.InputError, match=f"more of the model than llama-imatrix gives.*{message}"):
        dry_run(converted, store, **keys)


def test_a_gguf_that_llama_cpp_does_not_know_either_is_still_made_without_data(tools, unknown_gguf, tmp_path):
    cause = r"Nor does llama.cpp .* load it \(.*unknown model architecture: 'other'"
    with pytest.raises(jobs.InputError, match=f"{cause}.*--method rtn"):
        dry_run(unknown_gguf, tmp_path / "store")
    plan = dry_run(unknown_gguf, tmp_path / "store", method="rtn")
    assert "nothing is measured" in plan.warnings[0] and "evaluate" not in plan.stages


@pytest.mark.parametrize(
    ("stem", "is_quantized"),
    [
        *((stem, False) for stem in ("altup_router", "ssm_conv1d_q", "engram_gate", "hc_attn_fn")),
        *((stem, True) for stem in ("shortconv.in_proj", "time_mix_key", "indexer.attn_q_b")),
    ],
)
def test_names_tell_which_matrices_llama_cpp_needs_as_floats(stem, is_quantized):
    entry = TensorEntry(name=f"blk.0.{stem}.weight", type="F32", shape=(4, 256), offset=0, size=4096)
    assert (spec_from_gguf_name(entry).role == Role.MATRIX) == is_quantized


def test_without_the_script_the_refusal_names_it(gemma2, tmp_path):
    with pytest.raises(jobs.InputError, match=f"'gemma2', is not supported in GGUF.*set {SCRIPT} to its"):
        dry_run(gemma2, tmp_path / "store")


def test_before_its_conversion_a_job_plans_only_that(gemma2, script, tmp_path):
    plan = cli_json("submit", "quantize", "--model", gemma2, "--store", tmp_path / "store", "--dry-run")
    assert (plan["variants"], plan["stages"]) == ([], {"ingest": {"to_run": 2, "cached": 0}})
    assert "Only the conversion is planned" in plan["warnings"][-1]
    with pytest.raises(jobs.InputError, match="Make W4A16 in another job"):
        dry_run(gemma2, tmp_path / "store", "Q8_0", "W4A16")
    edit_json(
        (unknown := shutil.copytree(gemma2, tmp_path / "unknown")) / "config.json", model_type="unheard-of"
    )
    with pytest.raises(jobs.InputError, match="Remove --drop-tensors"):
        dry_run(unknown, tmp_path / "store", drop_tensors="model.norm")


def test_another_script_converts_again(gemma2, converted, store, tmp_path, monkeypatch):
    copy = shutil.copytree(required_tool("convert_hf_to_gguf.py").resolve().parent, tmp_path / "llama.cpp")
    monkeypatch.setenv(SCRIPT, str(copy / "convert_hf_to_gguf.py"))
    assert dry_run(gemma2, store, "Q8_0", eval_tokens=0).variants[0].name == "Q8_0"
    with (copy / "conversion/gemma.py").open("a") as file:
        file.write("\n")
    assert dry_run(gemma2, store, "Q8_0", eval_tokens=0).stages["ingest"].to_run == 1


def test_the_script_gets_only_data_and_no_network_and_its_last_words_are_shown(
    gemma2, script, quantize, tmp_path
):
    model = shutil.copytree(gemma2, tmp_path / "own-code")
    (model / "modeling.py").write_text("")
    code = {"auto_map": {"AutoConfig": "someone/else--modeling.Config"}}
    edit_json(model / "config.json", model_type="unheard-of", text_config=code, **code)
    edit_json(model / "tokenizer_config.json", vocab_file=str(script), **code)
    seen = tmp_path / "seen"
    with socket.create_server(("127.0.0.1", 0)) as server:
        script.write_text(
            f"import shutil, socket, sys\nshutil.copytree(sys.argv[1], {str(seen)!r})\n"
            f"socket.socket().connect({server.getsockname()})"
        )
        with pytest.raises(
            jobs.JobFailed, match=r"(?s)could not convert own-code.*may not use the network.*CONVERT_PYTHON"
        ) as failed:
            quantize(model)
    assert failed.value.exit_code == 2 and not list(seen.glob("*.py"))
    settings = (seen / "config.json").read_text() + (seen / "tokenizer_config.json").read_text()
    assert "unheard-of" in settings and "auto_map" not in settings and "vocab_file" not in settings
