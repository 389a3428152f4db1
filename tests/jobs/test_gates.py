"""Each gate refuses a release that is damaged in the way that it guards against."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import jobs
from cluster.blobs import Blobs, Span
from cluster.outputs import Result
from cluster.store import open_store
from jobs.releases.latest import latest_release
from tests.support.models import edit_json, edit_weights
from tests.support.releases import recipe_in
from tests.support.runs import cli, cli_json, manifest_of, release_digests
from workers.containers.gguf import container as gguf_container
from workers.encodings import Encodings

QUICK = {"method": "rtn", "shard_windows": 4}


@pytest.fixture
def refusal(quantize, tmp_path):
    def run(model, *variants, **keys):
        before = latest_release(store := open_store(str(tmp_path / "store")), "tiny")
        with pytest.raises(jobs.JobFailed) as caught:
            quantize(model, *variants, **QUICK | keys)
        result = caught.value.result
        assert (result.status, result.exit_code, latest_release(store, "tiny")) == ("refused", 3, before), (
            result.error
        )
        assert release_digests(result.release)
        return result.error

    return run


@pytest.fixture
def header(monkeypatch):
    """Makes the planner write other metadata. None removes a key."""
    sound = gguf_container.model_metadata

    def change(changes):
        monkeypatch.setattr(
            gguf_container,
            "model_metadata",
            lambda *given: {k: v for k, v in (sound(*given) | changes).items() if v is not None},
        )

    return change


def damage_encoded(store, change):
    """As a faulty encoder would: rewrite the cached head and embeddings, and forget what followed."""
    blobs = Blobs(open_store(str(store)))
    for path in (store / "results/quantize").iterdir():
        encodings = Result.from_bytes(path.read_bytes(), "").read(Encodings)
        if encodings.shape == (640, 256):
            (tensor,) = encodings.tensors
            blocks = np.frombuffer(blobs.get(*tensor.fields["rows"]), [("d", "<f2"), ("q", "i1", 32)]).copy()
            change(blocks)
            blob = blobs.put(blocks.tobytes())
            tensor.fields["rows"] = (Span(blob, 0, blob.size, blob.sha256),)
            value = encodings.model_dump(mode="json")
            path.write_bytes(
                Result(
                    key=f"quantize/{path.stem}", value=value, blobs=[blob, tensor.row_sizes.pack]
                ).to_bytes()
            )
    for stage in ("export", "verify", "evaluate"):
        shutil.rmtree(store / "results" / stage)


@pytest.mark.parametrize(
    ("change", "causes"),
    [
        (
            lambda blocks: np.put(blocks["d"], 5, 100 * blocks["d"][5]),
            ["structure failed: token_embd.weight has a row (0)"],
        ),
        (lambda blocks: blocks["d"][8:16].fill(0), ["structure failed: token_embd.weight has a row (1)"]),
        (lambda blocks: blocks["d"].fill(np.nan), ["is not finite", "kl failed"]),
        (
            lambda blocks: np.copyto(blocks["q"], blocks["q"][::-1].copy()),
            ["kl failed", "top_token_agreement failed"],
        ),
        (lambda blocks: np.bitwise_and(blocks["q"], -8, out=blocks["q"]), ["regression failed"]),
    ],
    ids=["one scale times 100", "a row erased", "not finite", "shuffled codes", "a little worse"],
)
def test_damaged_weights(model, quantize, refusal, tmp_path, change, causes):
    gates = {"min_top_token_agreement": 0.5}
    quantize(model, "Q8_0", gates=gates, **QUICK)
    damage_encoded(tmp_path / "store", change)
    error = refusal(model, "Q8_0", gates=gates)
    assert all(cause in error for cause in causes), error


def test_a_decoder_that_the_gguf_package_disagrees_with(model, refusal, monkeypatch):
    sound = gguf_container.decode
    monkeypatch.setattr(gguf_container, "decode", lambda *given: sound(*given) * 1.01)
    assert "the gguf package decodes" in refusal(model, "Q8_0", eval_tokens=0)


def test_a_lost_tensor(model, refusal, monkeypatch):
    pack = gguf_container.header_parts
    monkeypatch.setattr(gguf_container, "header_parts", lambda fields, table: pack(fields, table[:-1]))
    assert "output.weight is missing" in refusal(model, "Q8_0", eval_tokens=0)


def test_an_undeclared_scale(model, refusal, monkeypatch):
    monkeypatch.setattr(gguf_container, "computed_tensors", lambda _: {"token_embd.scale": (1.0,)})
    assert "token_embd.scale is a scale for a tensor that takes none" in refusal(model, "Q8_0", eval_tokens=0)


def test_limits_and_required_checks_and_loosening_them(model, quantize, refusal, tmp_path):
    error = refusal(model, "Q4_0", gates={"max_size": "100KB", "max_kl": 0.001, "require": "Runtime"})
    assert all(cause in error for cause in ("size failed", "kl failed", "runtime not run"))
    (release,) = cli_json("releases", "list", "tiny", "--store", tmp_path / "store")["releases"]
    assert (
        "kl failed" in cli("releases", "show", f"tiny@{release['id']}", "--store", tmp_path / "store").output
    )
    own = {"type": "Q4_0", "gates": {"max_kl": 1, "skip": "size"}}
    assert quantize(model, own, gates={"max_size": "100KB", "max_kl": 0.001}, **QUICK).changed


def test_a_required_check_that_cannot_run_is_refused_at_planning(model, quantize):
    with pytest.raises(jobs.InputError, match="requires the check kl, and cannot be measured"):
        quantize(model, gates={"require": "kl"}, eval_tokens=0)


def test_doctor_finds_the_runtimes_that_jobs_would(with_llama_cpp, monkeypatch, tmp_path):
    monkeypatch.setenv("QUANTFLEET_VLLM", str(tmp_path / "absent"))
    checks = cli_json("doctor", "--store", tmp_path, exit_code=1)["checks"]
    assert [(check["name"], check["status"]) for check in checks[-2:]] == [
        ("llama.cpp", "passed"),
        ("vLLM", "failed"),
    ]


def says_only(token):
    """Every embedding has one large coordinate, which only this token's row of the head reads."""

    def change(weights):
        weights["model.embed_tokens.weight"][:, 0] = 1000
        weights["model.norm.weight"][0] = 1
        weights["lm_head.weight"][token, 0] = 2

    return change


def test_a_sound_file_passes_every_check_in_llama_cpp(model, quantize, with_llama_cpp, tmp_path):
    edit_weights(model, says_only(300))  # The second of three stop ids.
    edit_json(model / "generation_config.json", eos_token_id=[1, 300, 301])
    required = ["structure", "runtime", "token_ids", "template", "stops", "panel", "kl"]
    first = quantize(model, "Q8_0", gates={"require": required}, split_size="500KB", **QUICK)
    runtime = manifest_of(first.release).variants[0].runtime
    assert runtime.kind == "served"
    assert {(reply.stopped, reply.source_agreement) for reply in runtime.replies} == {(True, 1.0)}
    again = quantize(model, "Q8_0", gates={"require": required}, split_size="500KB", **QUICK)
    assert (again.release, again.tasks.ran) == (first.release, 0)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"llama.attention.head_count": None}, "runtime failed"),
        ({"tokenizer.ggml.add_bos_token": True}, "token_ids failed"),
        ({"tokenizer.chat_template": "{{ messages[-1].content }}"}, "template failed"),
        ({"llama.rope.freq_base": 2.0}, "panel failed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_header_that_only_a_runtime_meets(
    model, refusal, with_llama_cpp, header, changes, cause, tmp_path
):
    header(changes)
    error = refusal(model, "Q8_0")
    assert cause in error
    assert "kl failed" not in error and str(tmp_path) not in error


def test_a_reply_that_does_not_stop(model, refusal, with_llama_cpp, header):
    edit_weights(model, says_only(300))
    edit_json(model / "generation_config.json", eos_token_id=[1, 300])
    header({"tokenizer.ggml.eot_token_id": None})
    assert "stops failed" in refusal(model, "Q8_0")


def test_provenance_rebuilds_the_same_bytes_in_an_empty_store(model, quantize, texts, tmp_path):
    for number in (1, 2):
        (tmp_path / f"set{number}").mkdir()
        (tmp_path / f"set{number}/text.txt").write_text(
            (texts / "calibration.txt").read_text()[number * 3000 :]
        )
    mixed = {str(tmp_path / f"set{number}/text.txt"): number for number in (1, 2)}
    first = quantize(model, "Q4_K_M", "W4A16", calibration=mixed, description="# `a` <b>", shard_windows=8)
    (fresh := tmp_path / "fresh").mkdir()
    (fresh / "recipe.yaml").write_text(recipe_in(Path(first.release, "PROVENANCE.md").read_text()))
    shutil.copytree(model, fresh / "tiny")
    shutil.copytree(tmp_path / "set2", fresh / "2")
    for file in (tmp_path / "set1/text.txt", texts / "evaluation.txt"):
        shutil.copy(file, fresh)
    rebuilt = cli_json("submit", "quantize", "--recipe", fresh / "recipe.yaml", "--store", fresh / "store")
    assert release_digests(rebuilt["release"]) == release_digests(first.release)
    assert Path(rebuilt["release"]).name == Path(first.release).name
