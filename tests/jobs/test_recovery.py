"""Faults of a folder store and of embedded Ray."""

import json
import os
import subprocess

import psutil
import pytest
import yaml

import jobs
from cluster.blobs import blob_key
from cluster.outputs import Result
from tests.support.runs import COMMAND, DATA_FREE, cli_json, published, release_digests
from tests.support.servers import wait_for


def results(store):
    return {path: path.stat().st_mtime_ns for path in (store / "results").rglob("*.json")}


@pytest.mark.parametrize("stage", ["ingest", "collect", "quantize"])
def test_a_corrupt_blob_is_made_again_and_nothing_else_is(model, quantize, tmp_path, stage):
    store = tmp_path / "store"
    first = quantize(model, "Q4_K_M", eval_tokens=0)
    expected = release_digests(quantize(model, "Q4_K_M", "Q8_0", store=tmp_path / "clean").release)
    before = results(store)
    records = {path: Result.from_bytes(path.read_bytes(), "") for path in before if path.parent.name == stage}
    victim = max(
        (path for path in records if "windows" not in records[path].value),
        key=lambda p: records[p].blobs[0].size,
    )
    blob = store / blob_key(records[victim].blobs[0].sha256)
    blob.write_bytes(bytes(blob.stat().st_size))

    assert release_digests(quantize(model, "Q4_K_M", "Q8_0").release) == expected
    redone = {path for path, written in before.items() if path.stat().st_mtime_ns != written}
    # A file that names the lost pieces is laid out again.
    assert victim in redone and {path.parent.name for path in redone - {victim}} <= {"export"}
    assert release_digests(first.release).items() <= expected.items()


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if os.geteuid() or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", disk]).returncode:
        pytest.skip("Mounting a small disk needs root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_fails_clearly_and_leaves_latest_alone(model, quantize, small_disk, tmp_path):
    store = small_disk / "store"
    quantize(model, "Q4_K_M", store=store)
    releases, latest = published(store), (store / "releases/tiny/latest.json").read_bytes()
    (small_disk / "filler").write_bytes(bytes(psutil.disk_usage(str(small_disk)).free - 8 * 2**20))
    with pytest.raises(jobs.JobFailed, match="The disk is full") as caught:
        quantize(model, "Q4_K_M", "F32", store=store)
    assert caught.value.exit_code == 1
    assert (published(store), (store / "releases/tiny/latest.json").read_bytes()) == (releases, latest)

    (small_disk / "filler").unlink()
    before = results(store)
    finished = quantize(model, "Q4_K_M", "F32", store=store)
    assert before.items() <= results(store).items()
    assert release_digests(finished.release) == release_digests(quantize(model, "Q4_K_M", "F32").release)


def test_the_node_cache_gives_way_on_a_small_disk(model, quantize, s3_uri, small_disk, monkeypatch):
    monkeypatch.setenv("QUANTFLEET_CACHE", str(small_disk))
    (small_disk / "filler").write_bytes(bytes(44 * 2**20))  # That leaves 20 MB, which old blobs then fill.
    (small_disk / "blobs").mkdir()
    for number in range(19):
        (small_disk / "blobs" / f"{number:064}").write_bytes(bytes(2**20))
    result = quantize(model, "F32", "BF16", "F16", "Q8_0", "Q4_0", store=s3_uri, **DATA_FREE)
    assert len(release_digests(result.release)) == 5 and (small_disk / "filler").exists()


@pytest.mark.parametrize("moment", ["while Ray starts", "in mid-job"])
def test_sigterm_ends_a_job_as_ctrl_c_does(unknown_gguf, tmp_path, monkeypatch, moment):
    monkeypatch.delenv("QUANTFLEET_ADDRESS")
    store, flags = tmp_path / "store", ["--method", "rtn", "--eval-tokens", "0", "--json"]
    command = [*COMMAND, "submit", "quantize", "--model", unknown_gguf, "--store", store, *flags]
    # Everything that it starts inherits the mark, whoever its parent then is.
    monkeypatch.setenv("STARTED_BY", str(tmp_path))
    driver = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    monkeypatch.delenv("STARTED_BY")

    def family():
        everyone = psutil.process_iter(["environ", "name"])
        return [
            each.info["name"]
            for each in everyone
            if (each.info["environ"] or {}).get("STARTED_BY") == str(tmp_path)
        ]

    is_due = {
        "while Ray starts": lambda: "raylet" in family(),
        "in mid-job": lambda: any(store.glob("results/ingest/*")),
    }
    wait_for(is_due[moment], moment)
    driver.terminate()
    output, said = driver.communicate(timeout=120)
    assert (driver.returncode, json.loads(output)["status"]) == (130, "cancelled"), said
    assert "SIGTERM" not in said and "Traceback" not in said
    wait_for(lambda: not family(), "Ray's processes to end", 10)


def test_a_killed_embedded_driver_shows_as_lost_and_a_detached_retry_finishes(
    unknown_gguf, quantize, tmp_path, monkeypatch
):
    store, recipe = tmp_path / "killed", tmp_path / "recipe.yaml"
    recipe.write_text(yaml.dump({"model": str(unknown_gguf), "variants": ["Q8_0"], **DATA_FREE}))
    monkeypatch.delenv("QUANTFLEET_ADDRESS")
    command = [*COMMAND, "submit", "quantize", "--recipe", recipe, "--store", store]
    driver = psutil.Popen(
        command, env=os.environ | {"QUANTFLEET_HEARTBEAT": "0.1"}, stderr=subprocess.DEVNULL
    )
    wait_for(lambda: any(store.glob("results/ingest/*")), "the source to be stored")
    family = [driver, *driver.children(recursive=True)]
    for process in family:
        if process.is_running():
            process.kill()
    driver.wait()
    wait_for(
        lambda: cli_json("list", "--store", store)["jobs"][0]["status"] == "lost", "the heartbeat to lapse"
    )
    before, job = results(store), cli_json("list", "--store", store)["jobs"][0]["job"]

    again = cli_json("retry", job[-6:], "--store", store, "--detach", "--address", "inline")["job"]
    cli_json("logs", "--follow", again, "--store", store)
    record = cli_json("status", again, "--store", store)
    assert (record["status"], record["retry_of"]) == ("succeeded", job)
    assert before.items() <= results(store).items()
    monkeypatch.setenv("QUANTFLEET_ADDRESS", "inline")
    assert release_digests(record["release"]) == release_digests(
        quantize(unknown_gguf, "Q8_0", **DATA_FREE).release
    )


def test_a_job_that_is_stopped_in_each_stage_loses_nothing(model, quantize, tmp_path, monkeypatch):
    def interrupt(_, task, __):
        if task.stage == stage:
            raise KeyboardInterrupt

    store, before = tmp_path / "store", {}
    for stage in ("ingest", "calibrate", "collect", "quantize", "export", "verify", "evaluate", "publish"):
        with monkeypatch.context() as patch, pytest.raises(jobs.JobFailed, match="cancelled"):
            patch.setattr("jobs.tracking.monitor.Monitor.finished", interrupt)
            quantize(model, "Q4_K_M")
        assert published(store) == [] and before.items() <= (before := results(store)).items(), stage
    clean = quantize(model, "Q4_K_M", store=tmp_path / "clean")
    assert release_digests(quantize(model, "Q4_K_M").release) == release_digests(clean.release)


def test_after_an_interrupted_three_bit_run_four_bits_reuse_only_what_is_theirs(
    model, quantize, tmp_path, monkeypatch
):
    def interrupt(_, task, __):
        if task.label == "block 1":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(jobs.JobFailed, match="cancelled"):
        patch.setattr("jobs.tracking.monitor.Monitor.finished", interrupt)
        quantize(model, "Q3_K_M", eval_tokens=0)
    resumed = quantize(model, "Q4_K_M", eval_tokens=0)
    clean = quantize(model, "Q4_K_M", eval_tokens=0, store=tmp_path / "clean")
    assert release_digests(resumed.release) == release_digests(clean.release)
    assert resumed.tasks.ran < clean.tasks.ran
