import os
import threading
from pathlib import Path

import pytest

from cluster.blobs import blob_key
from cluster.documents import now, sha256_hex
from cluster.store import open_store
from cluster.store.folder import FolderStore
from cluster.store.marker import connect_store
from jobs.maintenance import gc
from jobs.maintenance.gc import collect_garbage
from jobs.releases.layout import deletion_key, release_folder
from jobs.running.results import JobResult
from jobs.tracking.records import JobRecord, Lease, job_key, new_job_id, save_record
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


def add_job(store, *, is_running, results=(), blobs=(), folders=()):
    times = {"submitted": now(), "heartbeat": now(), "lost_after_seconds": 86400}
    record = JobRecord(
        job=new_job_id(), kind="quantize", name="tiny", status="running", address=None, retry_of=None, **times
    )
    lease = Lease(results=list(results), blobs=list(blobs), folders=list(folders))
    store.save(job_key(record.job, "lease.json"), lease, durable=False)
    save_record(store, record if is_running else record.ending(JobResult(job=record.job, status="failed")))


def littered(folder, nights):
    """A store in which each night left a job, a release's remains and some cache, and one job still runs."""
    store = connect_store(folder, create=True)
    digests = [sha256_hex(b"%d" % number) for number in range(40 * nights)]
    for night in range(nights):
        add_job(store, is_running=False)
        store.write(f"{release_folder('tiny', f'{night:016}')}/Q8_0/model.gguf", [b""], durable=False)
    for digest in digests:
        store.write(blob_key(digest), [b""], durable=False)
    for path in folder.rglob("*"):
        os.utime(path, (0, 0))
    add_job(store, is_running=True, results=[f"quantize/{digest}" for digest in digests[: 10 * nights]])
    return digests


class CountedStore(FolderStore):
    """Counts requests, and each name in a listing."""

    work = 0

    def _path(self, key):
        self.work += 1
        return super()._path(key)

    def _children(self, folder):
        self.work += len(children := super()._children(folder))
        return children


def test_ten_times_the_store_is_ten_times_the_work(tmp_path, monkeypatch):
    monkeypatch.setattr(gc, "_LEAST_BATCH", 30)
    work = []
    for nights in (3, 30):
        littered(tmp_path / str(nights), nights)
        store = CountedStore(tmp_path / str(nights))
        removed = collect_garbage(store, keep_releases=0, keep_days=0, dry_run=False).removed
        assert [removed[kind].count for kind in ("releases", "jobs", "blobs")] == [
            nights,
            nights,
            40 * nights,
        ]
        work.append(store.work)
    assert work[1] < 11 * work[0]


@pytest.mark.parametrize("marker_seconds", [300, 0])
def test_a_job_that_begins_meanwhile_keeps_what_it_leases(tmp_path, monkeypatch, marker_seconds):
    monkeypatch.setattr(gc, "_LEAST_BATCH", 30)
    monkeypatch.setattr(gc, "DELETION_SECONDS", marker_seconds)
    last_blob, folder = max(littered(tmp_path, 3)), release_folder("tiny", f"{1:016}")

    class JoinedStore(FolderStore):
        def write(self, key, chunks, **options):
            if key == deletion_key(folder):  # At the last moment at which a job would find no marker.
                add_job(self, is_running=True, folders=[folder])
            super().write(key, chunks, **options)

        def delete(self, key):
            if key.startswith("blobs/") and len(self.entries("blobs")) == 120:
                add_job(self, is_running=True, blobs=[last_blob])
            super().delete(key)

    collect_garbage(JoinedStore(tmp_path), keep_releases=0, keep_days=0, dry_run=False)
    left = {key for key in keys(str(tmp_path)) if key.startswith(("releases/", "blobs/"))}
    assert left == {f"{folder}/Q8_0/model.gguf", blob_key(last_blob)}
