"""Documents as each released format wrote them, less the weights. They must always open, unedited."""

import shutil
from pathlib import Path

import pytest

from cluster.store import open_store
from jobs import Manifest
from jobs.graphs.tokens import KeptCorpus
from jobs.releases.latest import latest_release
from jobs.releases.layout import manifest_key
from jobs.releases.records import content_id
from jobs.running.submission import load_submission
from tests.support.runs import cli_json


@pytest.fixture(params=sorted((Path(__file__).parent / "stores").iterdir()), ids=lambda path: path.name)
def store(request, tmp_path):
    return open_store(str(shutil.copytree(request.param, tmp_path / "store")))


def test_jobs_open(store):
    (job,) = cli_json("list", "--store", store.uri)["jobs"]
    assert (job["status"], job["tasks"]) == ("succeeded", {"ran": 15, "cached": 0})
    assert "Job succeeded" in cli_json("logs", job["job"], "--store", store.uri)["lines"][-1]
    assert load_submission(store, job["job"]).requests[0].recipe.variants[0].type == "NVFP4"


def test_releases_open_and_would_get_the_same_id_today(store):
    manifest = store.load(manifest_key("tiny", latest_release(store, "tiny")), Manifest)
    (variant,) = manifest.variants
    data = [manifest.evaluation, variant.calibration]
    assert content_id("tiny", manifest.source, variant.files, data, manifest.device) == manifest.id
    (corpus,) = store.entries("corpora")
    assert store.load(corpus.key, KeptCorpus).windows.array().size == manifest.evaluation.tokens
    assert cli_json("gc", "--store", store.uri, "--keep-releases", 0, "--keep-days", 0)["releases"] == []
