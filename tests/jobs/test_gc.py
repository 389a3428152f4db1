import os
import threading
from pathlib import Path

import pytest

from cluster.store import open_store
from jobs.maintenance.gc import collect_garbage
from tests.support.runs import cli_json, published, release_digests

EVERYTHING = ["--keep-releases", 0, "--keep-days", 0]


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    return request.getfixturevalue("s3_uri") if request.param == "s3" else str(tmp_path / "store")


def keys(store):
    return {entry.key for entry in open_store(store).entries()}


def test_gc_reports_first_and_never_takes_latest(model, quantize, store):
    old, new = (
        quantize(model, variant, store=store, method="rtn", eval_tokens=0) for variant in ("Q8_0", "Q6_K")
    )
    before = keys(store)
    assert not any(kind["count"] for kind in cli_json("gc", "--store", store, "--delete")["removed"].values())
    report = cli_json("gc", "--store", store, *EVERYTHING)
    assert (report["releases"], keys(store)) == ([old.release], before)

    assert cli_json("gc", "--store", store, "--delete", *EVERYTHING)["removed"] == report["removed"]
    assert {key.split("/")[0] for key in keys(store)} == {"quantfleet-store.json", "releases"}
    assert len(release_digests(new.release)) == 1
    assert len(published(store)) == 2
    assert quantize(model, "Q6_K", store=store, method="rtn", eval_tokens=0).release == new.release


def test_gc_beside_a_running_job_costs_it_nothing(model, quantize, tmp_path):
    store = tmp_path / "store"
    quantize(model, "Q4_K_M")
    expected = quantize(model, "Q4_K_M", "Q6_K", store=tmp_path / "undisturbed")
    earlier = set(store.glob("jobs/*/lease.json"))
    stop, rounds = threading.Event(), []

    def keep_collecting():
        # From when the job has leased its whole graph, and everything it needs is older than the retention.
        while not stop.wait(0.02):
            if any("export/" in path.read_text() for path in set(store.glob("jobs/*/lease.json")) - earlier):
                rounds.append(
                    collect_garbage(open_store(str(store)), keep_releases=0, keep_days=0, dry_run=False)
                )

    for path in store.rglob("*"):
        if path.is_file():
            os.utime(path, (0, 0))
    collector = threading.Thread(target=keep_collecting)
    collector.start()
    try:
        result = quantize(model, "Q4_K_M", "Q6_K")
    finally:
        stop.set()
        collector.join()
    assert sum(report.removed["jobs"].count for report in rounds) >= 1
    assert release_digests(result.release) == release_digests(expected.release)
    assert (
        result.tasks.ran == 3 + 1 + 1 + 5 + 2
    )  # Only Q6_K's blocks, export and evaluation, and the two copies.


def test_gc_refuses_a_folder_that_is_no_store(tmp_path):
    (tmp_path / "blobs").mkdir()
    Path(tmp_path / "blobs/precious").touch()
    assert "not a quantfleet store" in cli_json("gc", "--store", tmp_path, "--delete", exit_code=2)["error"]
