"""Damage to a store. The same command mends it, or names the object and the way out."""

import json
import os
import random
import re
import shutil
from collections import defaultdict
from pathlib import Path

import pytest
import yaml

import jobs
from cluster.store import open_store
from jobs.releases.layout import draft_key
from jobs.tracking.records import job_ids
from tests.support.runs import DATA_FREE, cli, cli_json, manifest_of, release_digests

SMALL = {"calibration_tokens": 64, "eval_tokens": 64, "window_tokens": 32, "method": "imatrix"}


def cut(path, rng):
    path.write_bytes(path.read_bytes()[: rng.randrange(path.stat().st_size - 1)])


def garble(path, rng):
    """In a document, one digit, which leaves it valid JSON."""
    data = bytearray(path.read_bytes())
    digits = [found.start() for found in re.finditer(rb"[1-8]", data)] if path.suffix == ".json" else []
    data[rng.choice(digits or range(len(data)))] ^= 1
    path.write_bytes(data)


def delete(path, rng):
    path.unlink()


def contents(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
    }


@pytest.fixture(scope="module")
def recipe(tiny_llama, texts, tmp_path_factory):
    file, calibration = tmp_path_factory.mktemp("healing") / "recipe.yaml", str(texts / "calibration.txt")
    file.write_text(
        yaml.dump(
            {
                "model": str(tiny_llama),
                "variants": ["Q8_0", "FP8_DYNAMIC", "Q5_1"],
                "calibration": calibration,
            }
            | SMALL
        )
    )
    return file


@pytest.fixture(scope="module")
def whole(recipe):
    """A store after one job, whose model wrote its own evaluation text."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jobs.releases.cards.quality_plot", lambda manifest: b"plot")
        result = cli_json("submit", "quantize", "--recipe", recipe, "--store", recipe.parent / "store")
    return recipe.parent / "store", Path(result["release"]).relative_to(recipe.parent / "store")


@pytest.fixture
def store(whole, tmp_path, no_plot):
    return shutil.copytree(whole[0], tmp_path / "store")


@pytest.fixture
def release(store, whole):
    return store / whole[1]


@pytest.fixture
def submit(recipe, store):
    return lambda *flags, **keys: cli_json(
        "submit", "quantize", "--recipe", recipe, "--store", store, *flags, **keys
    )


def by_kind(store):
    """Each stage's records and each stage's blobs are kinds of their own."""
    kinds, makers = defaultdict(list), {}
    for record in sorted(store.glob("results/*/*")):
        makers |= {
            blob["sha256"]: record.parent.name for blob in json.loads(record.read_text()).get("blobs", [])
        } | makers
    for path in sorted(path for path in store.rglob("*") if path.is_file() and path.name[0] != "."):
        top = path.relative_to(store).parts[0]
        kind = {"blobs": makers.get(path.name, "input"), "results": path.parent.name, "corpora": ""}.get(top)
        kinds[top, re.sub(r"\d+|tiny-.*\.", "", path.name) if kind is None else kind].append(path)
    return kinds


def figures(manifest):
    return [
        (each.name, each.files, each.side_files, each.quality, each.calibration) for each in manifest.variants
    ]


@pytest.mark.parametrize("damage", [cut, garble, delete])
def test_no_damaged_object_changes_what_is_published(whole, store, release, submit, damage):
    rng, published = random.Random(damage.__name__), contents(release)
    expected, kinds = figures(manifest_of(str(release))), by_kind(store)
    assert len(kinds) > 25
    for (top, kind), paths in kinds.items():
        shutil.rmtree(store), shutil.copytree(whole[0], store)
        damage(victim := rng.choice(paths), rng)
        if top in ("results", "blobs"):  # Or the job would have no need to read it.
            shutil.rmtree(store / "releases")
            if kind != "release-draft":
                shutil.rmtree(store / "results/release-draft")
            for stage in {"export", "verify", "evaluate", "quantize"} - {kind} if top == "blobs" else ():
                shutil.rmtree(store / "results" / stage)
        result = cli(
            "submit", "quantize", "--recipe", whole[0].parent / "recipe.yaml", "--store", store, "--json"
        )
        if result.exit_code:  # A changed digit may be that of the format's version.
            assert f"{victim} has format version" in result.stderr and "set it to 1" in result.stderr
            continue
        assert json.loads(result.stdout)["release"] == str(release), victim
        is_unseen = damage is garble and victim.suffix in (".gguf", ".safetensors")
        found = cli_json("releases", "verify", "tiny", "--store", store, *["--repair"] * is_unseen)
        assert (found["release"], len(found["repaired"])) == (str(release), is_unseen), victim
        assert figures(manifest_of(str(release))) == expected, victim
        if top == "releases":
            assert contents(release) == published and (
                is_unseen or victim.name == "latest.json" or str(victim) in result.stdout
            ), victim
        cli_json("gc", "--store", store, "--delete", "--keep-days", 0, "--keep-releases", 0)
        assert release_digests(str(release)), victim


def test_a_changed_kl_is_measured_again(store, release, submit):
    before = figures(manifest_of(str(release)))
    for folder in ("releases", "results/release-draft"):
        shutil.rmtree(store / folder)
    record = next(path for path in store.glob("results/evaluate/*") if "kl_mean" in path.read_text())
    record.write_text(re.sub(r'("kl_mean": )\d', r"\g<1>7", record.read_text()))
    result = submit()
    assert figures(manifest_of(result["release"])) == before
    assert (
        result["tasks"]["ran"]
        and f"{record} was damaged or lost, and has been made again." in result["warnings"]
    )


def test_a_record_under_another_key_is_not_believed(store, release, submit):
    first, second, _ = (path for path in store.glob("results/evaluate/*") if "kl_mean" in path.read_text())
    first.write_bytes(second.read_bytes())
    assert submit()["tasks"]["ran"] == 1


def test_a_manifest_whose_draft_is_damaged_too_is_made_anew(store, release, submit, whole):
    before, draft = figures(manifest_of(str(release))), store / draft_key(str(whole[1]))
    for path in (draft, release / "release-manifest.json"):
        cut(path, random.Random(0))
    assert (
        "Submit the release's recipe again"
        in cli("releases", "verify", "tiny", "--repair", "--store", store).stderr
    )
    assert str(draft) in " ".join(submit()["warnings"])
    assert figures(manifest_of(str(release))) == before
    assert cli_json("releases", "verify", "tiny", "--store", store)["problems"] == {}


@pytest.mark.parametrize(
    "command", [["releases", "promote", "tiny"], ["gc", "--delete", "--keep-releases", 0]]
)
@pytest.mark.parametrize("name", ["../latest.json", "release-manifest.json"])
def test_promote_and_gc_mend_what_they_need_and_say_so(store, release, command, name):
    before, victim = contents(release), (release / name).resolve()
    cut(victim, random.Random(0))
    assert str(victim) in cli_json("releases", "show", "tiny", "--store", store, exit_code=1)["error"]
    result = cli(*command, "--store", store)
    assert result.exit_code == 0 and f"{victim} was damaged or lost, and has been made again" in result.stderr
    assert cli_json("releases", "show", "tiny", "--store", store)["id"] == release.name
    assert contents(release) == before


def test_weights_that_the_cache_has_lost_are_kept_until_a_job_replaces_them(store, release, submit):
    before, weights = contents(release), release / "Q8_0/tiny-Q8_0.gguf"
    cli_json("gc", "--store", store, "--delete", "--keep-days", 0)
    garble(weights, random.Random(0)), (release / "README.md").unlink()
    found = cli_json("releases", "verify", release, "--repair", exit_code=1)
    assert (found["repaired"], list(found["problems"])) == (["README.md"], ["Q8_0/tiny-Q8_0.gguf"])
    assert weights.exists() and "damaged" in cli_json("releases", "show", "tiny", "--store", store)["states"]
    submit()
    assert contents(release) == before
    assert cli_json("releases", "show", "tiny", "--store", store)["states"] == ["latest"]


def test_a_repack_and_an_imatrix_are_mended_too(model, quantize, tmp_path):
    flags = "--model", model, "--store", tmp_path / "store", "--drop-tensors", "lm_head"
    before = contents(folder := Path(cli_json("submit", "repack", *flags)["release"]))
    (folder / "repacked/model.safetensors").unlink()
    cli_json("submit", "repack", *flags)
    assert contents(folder) == before
    first = quantize(model, kind="imatrix")
    before = contents(first.release)
    for file in first.files:
        garble(Path(file), random.Random(0))
    assert len(quantize(model, kind="imatrix").warnings) == 3
    assert contents(first.release)["imatrix.gguf"] == before["imatrix.gguf"]


@pytest.mark.parametrize("name", ["record.json", "lease.json"])
@pytest.mark.parametrize("is_newer", [True, False])
def test_gc_deletes_nothing_that_an_unreadable_job_might_use(store, submit, name, is_newer):
    victim = store / "jobs" / job_ids(open_store(str(store)))[0] / name
    victim.write_text(
        victim.read_text().replace('"format_version": 1', '"format_version": 7') if is_newer else "{"
    )
    for path in [*store.glob("results/*/*"), *store.glob("blobs/*/*")]:
        os.utime(path, (0, 0))
    days = 0 if is_newer and name == "record.json" else 1
    report = cli_json("gc", "--store", store, "--delete", "--keep-days", days)
    assert str(victim) in report["warnings"][0] and victim.exists()
    assert submit()["tasks"]["ran"] == 0 and report["removed"]["blobs"]["count"] == 0
    listed = cli_json("list", "--store", store)
    assert (len(listed["jobs"]), len(listed["warnings"])) == ((1, 1) if name == "record.json" else (2, 0))


def test_a_retry_names_the_input_that_it_lacks(store):
    (job,) = job_ids(open_store(str(store)))
    garble(victim := store / "jobs" / job / "submission.json", random.Random(1))
    error = cli_json("retry", job, "--store", store, exit_code=1)["error"]
    assert error == f"{victim} is damaged: it does not match its checksum. Submit the job again."


def test_a_nightly_says_which_variants_latest_has_lost(store, tiny_llama, tmp_path):
    (tmp_path / "nightly.yaml").write_text(
        yaml.dump({"models": [str(tiny_llama)], "variants": "Q8_0"} | DATA_FREE)
    )
    result = cli_json("submit", "nightly", tmp_path / "nightly.yaml", "--store", store)
    (entry,) = result["models"]
    assert entry["dropped_variants"] == ["FP8_DYNAMIC", "Q5_1"]
    assert "`latest` no longer has FP8_DYNAMIC, Q5_1" in entry["warnings"][0]
    assert (
        len([line for line in Path(result["files"][1]).read_text().splitlines() if "| dropped |" in line])
        == 2
    )


def test_a_job_that_fails_in_an_empty_store_found_nothing_cached(model, quantize, monkeypatch):
    def refuse(_, tasks):
        if {task.stage for task in tasks} >= {"quantize"} and not any(t.stage == "ingest" for t in tasks):
            raise jobs.InputError("No node is large enough.")

    monkeypatch.setattr("cluster.runner.Runner.check_fits", refuse)
    with pytest.raises(jobs.JobFailed) as failed:
        quantize(model, **DATA_FREE)
    assert failed.value.result.tasks.model_dump() == {"ran": 1, "cached": 0}
