"""Nothing that quantfleet did not write is ever deleted."""

import os
from datetime import UTC, datetime
from pathlib import Path

import pytest

from cluster.store import FolderStore, open_store
from cluster.store.marker import MARKER_KEY, connect_store
from jobs.maintenance.gc import collect_garbage
from jobs.releases.layout import release_folder
from tests.support.releases import file, manifest, place, release, safetensors_variant, variant
from tests.support.runs import cli_json
from tests.support.servers import BUCKET

ID, SHA256, JOB = "0123456789abcdef", "ab" * 32, "20200101-000000-abcdef"
PROJECT = ["releases/app/v1.0/app.tar", "results/exp/scores.csv", "blobs/photo.jpg"]


@pytest.fixture(params=["folder", "s3"])
def empty(request, tmp_path):
    return open_store(request.getfixturevalue("s3_uri") if request.param == "s3" else str(tmp_path / "proj"))


@pytest.fixture
def store(empty):
    return connect_store(empty.uri, create=True)


def put(store, keys):
    for key in keys:
        store.write(key, [b"precious"], durable=False)
    return set(keys)


def keys(store):
    return {entry.key for entry in store.entries()}


def collect(store):
    """Everything counts as old, whatever the server's clock says."""
    return collect_garbage(store, keep_releases=0, keep_days=-1, dry_run=False)


@pytest.mark.parametrize("others", [PROJECT, ["notes.txt"], ["doctor/who.txt"]])
def test_a_new_store_is_refused_among_other_things(empty, others, tiny_llama):
    put(empty, others)
    submit = ["submit", "quantize", "--model", tiny_llama]
    for command in (submit, [*submit, "--dry-run"]):
        error = cli_json(*command, "--store", empty.uri, exit_code=2)["error"]
        assert f"such as {min(others)}" in error and f"--store {empty.uri}/quantfleet-store" in error
    check = cli_json("doctor", "--store", empty.uri, exit_code=1)["checks"][0]
    assert (check["status"], check["detail"]) == ("failed", error)
    assert "not a quantfleet store" in cli_json("gc", "--store", empty.uri, "--delete", exit_code=2)["error"]
    assert keys(empty) == set(others)
    assert connect_store(empty.locate("quantfleet-store"), create=True).stat(MARKER_KEY)


def test_litter_is_no_reason_to_refuse(empty):
    put(empty, [".DS_Store", "lost+found/#12", ".Trash-1000/files/a", "a/Thumbs.db", f"doctor/{ID}", "b/c"])
    empty.delete("b/c")  # Its folder stays.
    assert connect_store(empty.uri, create=True).stat(MARKER_KEY)


def test_a_store_that_another_job_makes_meanwhile_is_not_refused(tmp_path, monkeypatch):
    def overtaken(store, *arguments, **options):
        monkeypatch.undo()
        put(connect_store(store.uri, create=True), [f"jobs/{JOB}/record.json"])
        return store.entries(*arguments, **options)

    monkeypatch.setattr(FolderStore, "entries", overtaken)
    assert keys(connect_store(str(tmp_path), create=True)) == {MARKER_KEY, f"jobs/{JOB}/record.json"}


def test_gc_takes_all_that_is_ours_and_nothing_else(store):
    release(store, manifest(variant(content=b"old", side_files=[file("Q4_K_M/attached.bin")])))
    (old,) = (release_folder("tiny", name) for name in store.folders("releases/tiny"))
    latest = release_folder("tiny", release(store, manifest()).manifest.id)
    kept = {key for key in keys(store) if key.startswith(latest)} | {MARKER_KEY, "releases/tiny/latest.json"}

    parts = variant(files=[file(f"Q4_K_M/tiny-Q4_K_M-0000{n}-of-00002.gguf") for n in (1, 2)])
    place(store, unfinished := manifest(parts, safetensors_variant()))
    remains = ["repacked/part-1.safetensors", "95MB/tiny-95MB-Q4_K_M.gguf", "mmproj-tiny-F16.gguf"]
    put(store, [f"releases/tiny/{ID}/{name}" for name in remains])
    put(store, [f"blobs/ab/{SHA256}", f"results/export/{SHA256}.json"])
    put(store, [f"jobs/{JOB}/{name}" for name in ("record.json", "summary.md", "log/000000.txt")])

    kept |= put(store, [*PROJECT, "releases/app/latest.json", "releases/tiny/v2/Q8_0/tiny-Q8_0.gguf"])
    kept |= put(store, [f"releases/tool/{ID}/{name}" for name in ("README.md", "LICENSE", "bin/tool")])
    for folder in (old, release_folder("tiny", unfinished.id)):
        kept |= put(store, [f"{folder}/{name}" for name in ("notes.txt", "Q4_K_M/mine.gguf")])
        kept |= put(store, [f"{folder}/Q4_K_M/tiny-Q4_K_M-mine.gguf"])
    kept |= put(store, [f"{old}/Q4_K_M/config.json", f"blobs/cd/{SHA256}", f"blobs/ab/{SHA256}.bak"])
    kept |= put(store, [f"results/{SHA256}.json", "results/export/scores.json", "jobs/nightly.sh"])
    kept |= put(store, [f"jobs/{JOB}/notes.txt", f"jobs/{JOB}/log/mine.txt", "jobs/other/record.json"])

    counts = {kind: removed.count for kind, removed in collect(store).removed.items()}
    assert counts == {"releases": 3, "results": 2, "blobs": 1, "jobs": 1, "unfinished writes": 0}
    assert keys(store) == kept
    # What is left of the old release has no manifest now, like the remains of an interrupted job.
    assert not any(removed.count for removed in collect(store).removed.values())
    assert keys(store) == kept


def test_gc_takes_only_our_scratch_files(tmp_path):
    store = connect_store(str(tmp_path), create=True)
    paths = [Path(store.locate(f".scratch/{name}")) for name in (ID * 2, "draft.txt", f"mine/{ID * 2}")]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.touch()
        os.utime(path, (0, 0))
    assert collect(store).removed["unfinished writes"].count == 1
    assert [path.exists() for path in paths] == [False, True, True]


def test_gc_aborts_only_our_uploads(s3_uri, s3_client):
    store = connect_store(s3_uri, create=True)
    ours = [f"blobs/ab/{SHA256}", f"releases/tiny/{ID}/Q8_0/tiny-Q8_0.gguf"]
    others = ["backup.tar", "releases/app/v1.0/model.gguf", f"their-store/blobs/ab/{SHA256}"]
    for key in ours + others:
        s3_client.create_multipart_upload(Bucket=BUCKET, Key=store.prefix + key)

    def dated(parsed, **_):  # SeaweedFS does not say when an upload began.
        for upload in parsed.get("Uploads", []):
            upload["Initiated"] = datetime(2020, 1, 1, tzinfo=UTC)

    store._client.meta.events.register("after-call.s3.ListMultipartUploads", dated)
    assert collect(store).removed["unfinished writes"].count == len(ours)
    left = s3_client.list_multipart_uploads(Bucket=BUCKET, Prefix=store.prefix)["Uploads"]
    assert {upload["Key"].removeprefix(store.prefix) for upload in left} == set(others)
