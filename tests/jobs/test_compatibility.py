"""Stores as earlier commits wrote them, less the weights. They must always open, unedited.

`version-1` is from before the first release, whose ids differ. `version-1-released` is from commit cffaf57,
and keeps its job's inputs. In both, the folders of the machine that wrote them are renamed.
"""

import json
import shutil
from pathlib import Path

import pytest

import jobs
from cluster.store import open_store
from jobs.graphs.tokens import KeptCorpus
from jobs.releases.cards import render_cards
from jobs.releases.layout import draft_key
from jobs.releases.mending import ReleaseDraft, latest_manifest
from jobs.releases.records import release_id
from jobs.running.submission import load_submission
from jobs.tracking.records import job_ids, job_key
from tests.support.noise import write_noise_weights
from tests.support.runs import cli_json, manifest_of, release_digests

STORES = Path(__file__).parent / "stores"
released = pytest.mark.parametrize("store", ["version-1-released"], indirect=True)


@pytest.fixture(params=sorted(path.name for path in STORES.iterdir()))
def store(request, tmp_path):
    return open_store(str(shutil.copytree(STORES / request.param, tmp_path / "store")))


@pytest.mark.parametrize(
    ("store", "tasks", "variant"),
    [("version-1", 15, "NVFP4"), ("version-1-released", 23, "Q4_K_M")],
    indirect=["store"],
)
def test_jobs_open(store, tasks, variant):
    (job,) = cli_json("list", "--store", store.uri)["jobs"]
    assert (job["status"], job["tasks"]) == ("succeeded", {"ran": tasks, "cached": 0})
    assert "Job succeeded" in cli_json("logs", job["job"], "--store", store.uri)["lines"][-1]
    assert load_submission(store, job["job"]).requests[0].recipe.variants[0].type == variant


def test_releases_and_corpora_open(store):
    (corpus,) = store.entries("corpora")
    tokens = store.load(corpus.key, KeptCorpus).windows.array().size
    assert tokens == latest_manifest(store, "tiny").evaluation.tokens


def test_gc_takes_everything_but_the_latest_release_and_the_corpus(store):
    kept = [entry for entry in store.entries() if entry.key.startswith(("corpora", "quantfleet", "releases"))]
    cli_json("gc", "--store", store.uri, "--delete", "--keep-releases", 0, "--keep-days", 0)
    assert store.entries() == kept


@released
def test_a_release_would_get_the_same_id_today(store):
    manifest = latest_manifest(store, "tiny")
    assert [release_id(manifest)] == [manifest.id] == store.folders("releases/tiny")


@released
def test_a_changed_figure_is_not_given_new_sums(store, no_plot):
    folder = Path(store.locate(f"releases/tiny/{latest_manifest(store, 'tiny').id}"))
    sound = (path := folder / "release-manifest.json").read_bytes()
    cards = render_cards(latest_manifest(store, "tiny"), sound)
    path.write_bytes(sound.replace(b'"kl_mean": 0', b'"kl_mean": 7')), (folder / "SHA256SUMS").write_text("0")
    repair = "releases", "verify", "tiny", "--repair", "--store", store.uri
    assert path.name in cli_json(*repair, exit_code=1)["problems"]
    assert not (folder / "README.md").exists()
    draft = ReleaseDraft(manifest=sound, cards=cards).model_dump_json()  # With no checksum, as then.
    store.write(draft_key(f"releases/tiny/{folder.name}"), [draft.encode()])
    assert path.name not in cli_json(*repair, exit_code=1)["problems"]  # The weights are not kept here.
    assert path.read_bytes() == sound


@released
def test_a_job_can_be_retried(store, tmp_path):
    (job,), before = job_ids(store), latest_manifest(store, "tiny")
    shutil.rmtree(store.locate("releases"))  # Or the retry could find its release already made.
    submission = json.loads(store.read(key := job_key(job, "submission.json")))
    (weights,) = submission["requests"][0]["source"]["weights"]
    path = tmp_path / weights["name"]
    write_noise_weights(path, {tensor["name"]: tensor["shape"] for tensor in weights["tensors"]})
    weights |= {"location": str(path), "stamp": open_store(str(tmp_path)).stat(path.name).stamp}
    store.write(key, [json.dumps(submission).encode()])

    result = jobs.retry(job, store=store.uri)
    after = manifest_of(result.release)
    assert (result.status, latest_manifest(store, "tiny").job) == ("succeeded", result.job)
    assert after.source.weights == before.source.weights
    assert release_digests(result.release).keys() == {f.path for v in before.variants for f in v.files}
    for new, old in zip(after.variants, before.variants, strict=True):
        method = "standard" if "gptq" in old.method else old.method  # The job had left it to the default.
        assert (new.method, new.calibration.files) == (method, old.calibration.files)
        assert new.quality.kl_mean == pytest.approx(old.quality.kl_mean, rel=0.5)
