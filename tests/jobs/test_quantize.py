"""The main job on tiny models: what is reused, and what the release says."""

import json
from pathlib import Path

import jsonschema
import numpy as np
import pytest

import jobs
from cluster.store import open_store
from tests.support.models import edit_json, edit_weights, make_model
from tests.support.runs import cli, cli_json, gguf_field, gguf_tensors, manifest_of, release_digests
from tests.support.vocabularies import TEMPLATE
from workers.containers.gguf.imatrix import parse_imatrix

DOCS = Path(__file__).parents[2] / "docs"


def ran(result, store):
    stages = cli_json("status", result.job, "--store", store)["stages"]
    return {name: stage["ran"] for name, stage in stages.items() if stage["ran"]}


def encoded(store):
    return set((store / "results/quantize").iterdir())


def latest(store, name="tiny"):
    return json.loads((store / "releases" / name / "latest.json").read_text())


def test_a_second_run_does_nothing_and_a_new_variant_only_what_it_lacks(model, quantize, tmp_path):
    store = tmp_path / "store"
    first, again = quantize(model, "Q6_K"), quantize(model, "q6_k")
    assert (again.tasks.ran, again.release, again.changed) == (0, first.release, False)
    assert again.tasks.cached == first.tasks.ran - 1  # All but copying the file into the release.

    before = encoded(store)
    both = quantize(model, "Q6_K", "Q4_K_M")
    tensors = manifest_of(both.release).variants[1].tensors
    assert len(encoded(store) - before) == sum(tensor.type == "Q4_K" for tensor in tensors) < len(tensors)
    assert ran(both, store) == {"quantize": 3, "export": 1, "verify": 1, "evaluate": 5, "publish": 2}
    assert release_digests(first.release).items() < release_digests(both.release).items()
    assert (latest(store)["release"], latest(store)["generation"]) == (Path(both.release).name, 2)


def test_the_plan_is_exact_and_writes_nothing(model, quantize, small_data, tmp_path):
    recipe = jobs.load_recipe(model=str(model), variants=["Q4_K_M", "NVFP4"], method="imatrix", **small_data)
    plan = jobs.dry_run(recipe, store=tmp_path / "store")
    assert not (tmp_path / "store").exists()
    assert not plan.cache_is_known

    result = quantize(model, "Q4_K_M", "NVFP4", method="imatrix")
    assert [v.size for v in plan.variants] == [Path(v.files[0]).stat().st_size for v in result.variants]
    assert [v.tensors for v in plan.variants] == [v.tensors for v in manifest_of(result.release).variants]
    assert {name: n.to_run for name, n in plan.stages.items()} | {"publish": 2} == ran(
        result, tmp_path / "store"
    )
    after = jobs.dry_run(recipe, store=tmp_path / "store")
    assert after.cache_is_known
    assert not any(stage.to_run for stage in after.stages.values())


def test_the_manifest_fits_its_published_schema_and_names_no_local_path(model, quantize, texts, tmp_path):
    (model / "LICENSE").write_text("Terms")
    (model / "README.md").write_text("A card")
    release = Path(quantize(model, "NVFP4", {"type": "Q8_0", "method": "rtn"}).release)
    text = (release / "release-manifest.json").read_text()
    schema = json.loads((DOCS / "release-manifest.schema.json").read_text())
    assert schema == jobs.Manifest.model_json_schema()
    jsonschema.validate(json.loads(text), schema)
    assert str(tmp_path.parent) not in text
    manifest = manifest_of(str(release))
    assert (release / "LICENSE").read_text() == "Terms"
    assert [dropped.name for dropped in manifest.source.dropped_files] == ["README.md"]
    assert [variant.calibration and variant.calibration.tokens for variant in manifest.variants] == [
        512,
        None,
    ]
    assert {check.name: check.status for check in manifest.variants[0].checks}["runtime"] == "not run"


def test_skipped_evaluation_is_never_shown_as_passed(model, quantize):
    variant = manifest_of(quantize(model, eval_tokens=0).release).variants[0]
    assert variant.quality is None
    assert {check.name for check in variant.checks if check.status != "not run"} == {"structure"}


def test_a_template_fix_reuses_tensors_in_a_new_release(model, quantize, tmp_path):
    first = quantize(model)
    edit_json(model / "tokenizer_config.json", chat_template=TEMPLATE + " ")
    second = quantize(model)
    assert second.release != first.release
    assert set(ran(second, tmp_path / "store")) == {"export", "verify", "evaluate", "publish"}
    assert gguf_field(second.variants[0].files[0], "tokenizer.chat_template") == TEMPLATE + " "


def test_a_source_on_s3_gives_the_same_bytes_and_its_jinja_template(model, quantize, s3_uri, tmp_path):
    edit_json(model / "tokenizer_config.json", chat_template=None)
    (model / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    for path in model.iterdir():
        open_store(f"{s3_uri}/tiny").write(path.name, [path.read_bytes()])
    variants = "Q4_K_M", "FP8_DYNAMIC"
    remote, local = (
        quantize(f"{s3_uri}/tiny", *variants),
        quantize(model, *variants, store=tmp_path / "other"),
    )
    assert release_digests(remote.release) == release_digests(local.release)
    assert gguf_field(remote.variants[0].files[0], "tokenizer.chat_template") == "{{ messages[0].content }}!"
    assert Path(remote.release, "FP8_DYNAMIC/chat_template.jinja").read_text() == "{{ messages[0].content }}!"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_as_windows_saves_it_is_the_same_text(model, quantize, texts, tmp_path, encoding):
    clean = quantize(model, eval_tokens=0)
    text = (texts / "calibration.txt").read_text()
    (tmp_path / "calibration.txt").write_text(f"\n{text}\n\n", encoding=encoding, newline="\r\n")
    assert (
        quantize(model, eval_tokens=0, calibration=str(tmp_path / "calibration.txt")).release == clean.release
    )


def test_model_written_text_is_seeded_and_evaluation_text_is_kept_for_the_name(model, quantize, tmp_path):
    def written(**keys):
        manifest = manifest_of(quantize(model, calibration=None, eval_text=None, **keys).release)
        return manifest.variants[0].calibration.tokens_sha256, manifest.evaluation.tokens_sha256

    calibration, evaluation = written(calibration_tokens=256)
    assert calibration != evaluation
    assert written(calibration_tokens=256, store=tmp_path / "empty") == (calibration, evaluation)
    edit_weights(model, lambda weights: weights["lm_head.weight"].neg_())
    retrained = written(calibration_tokens=256)
    assert retrained[0] != calibration
    assert retrained[1] == evaluation


def test_leaky_or_short_text_is_warned_of_in_the_manifest(model, quantize, small_data):
    result = quantize(model, calibration=small_data["eval_text"], calibration_tokens=10**6, shard_windows=999)
    short, leaky = manifest_of(result.release).warnings
    assert "of the 1,000,000 calibration tokens" in short
    assert "also calibration text" in leaky
    assert quantize(model).warnings == []


def test_a_fused_group_in_two_shards_has_one_tensor_scale(quantize, tmp_path):
    folder = make_model(tmp_path / "model", shard_size="300KB")
    shards = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert shards["model.layers.0.mlp.up_proj.weight"] != shards["model.layers.0.mlp.gate_proj.weight"]
    tensors = gguf_tensors(quantize(folder, "NVFP4", eval_tokens=0).variants[0].files[0])
    gate, up, down = (tensors[f"blk.0.ffn_{name}.scale"].data.item() for name in ("gate", "up", "down"))
    assert gate == up != down
    assert not {"token_embd.scale", "output.scale"} & tensors.keys()


def test_dead_columns_give_finite_blocks_and_are_counted(model, quantize, tmp_path):
    imatrix = parse_imatrix(Path(quantize(model, kind="imatrix").files[0]).read_bytes(), "ours")
    imatrix.sums["blk.0.ffn_down.weight"] = np.repeat([[0, 1]], 256, axis=1).astype(np.float32)
    del imatrix.sums["blk.1.ffn_up.weight"]
    (tmp_path / "dead.gguf").write_bytes(imatrix.to_gguf())
    variant = manifest_of(
        quantize(model, calibration=None, imatrix=str(tmp_path / "dead.gguf")).release
    ).variants[0]
    notes = {tensor.name: tensor.fallbacks for tensor in variant.tensors if tensor.fallbacks}
    assert list(notes) == ["blk.0.ffn_down.weight", "blk.1.ffn_up.weight"]
    assert "256 columns" in notes["blk.0.ffn_down.weight"][0]
    assert variant.quality.kl_mean < 0.5


def test_the_closing_table_and_plain_progress(model, texts, tmp_path):
    data = ["--calibration", texts / "calibration.txt", "--calibration-tokens", 128, "--eval-tokens", 64]
    result = cli("submit", "quantize", "--model", model, "--store", tmp_path / "store", *data)
    titles, row = (line.split() for line in result.stdout.splitlines()[:2])
    assert titles[:4] == ["variant", "size", "bits/weight", "KL"]
    assert (row[0], row[-1]) == ("Q4_K_M", "Q4_K_M/tiny-Q4_K_M.gguf")
    assert "quantize: 7/7 tasks, done" in result.stderr
    assert "\x1b" not in result.stderr
