"""Jobs over the Ray Jobs API, on a head and two workers with SeaweedFS, and the faults they must survive."""

import json
import random
import re
import signal
import subprocess
import threading
import time
from contextlib import suppress
from urllib.parse import urlsplit

import httpx2
import psutil
import pytest
import torch
import yaml

import jobs
from cluster.store import open_store
from tests.support.models import make_model
from tests.support.ray_cluster import ray_cluster
from tests.support.runs import COMMAND, DATA_FREE, cli, cli_json, manifest_of, published, release_digests
from tests.support.s3_proxy import DROP, DROP_ANSWER, s3_proxy
from tests.support.servers import wait_for

S3_TIMEOUT = 8


@pytest.fixture(scope="module")
def proxy(s3_client):
    with s3_proxy(urlsplit(s3_client.meta.endpoint_url).port) as server:
        yield server


@pytest.fixture(scope="module")
def recipe(tmp_path_factory, unknown_gguf):
    file = tmp_path_factory.mktemp("cluster") / "recipe.yaml"
    file.write_text(yaml.dump({"model": str(unknown_gguf), "variants": ["Q4_K_M", "F32"], **DATA_FREE}))
    return file


@pytest.fixture(scope="module")
def inline_bytes(recipe):
    return release_digests(
        jobs.submit(jobs.load_recipe(recipe), store=recipe.parent / "store", address="inline").release
    )


@pytest.fixture(scope="module")
def cluster(proxy):
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{proxy.server_port}",
        "QUANTFLEET_DEVICE": "auto",
        "QUANTFLEET_TEST_GPUS_ON_CPU": "1",
        "QUANTFLEET_S3_TIMEOUT": str(S3_TIMEOUT),
    }
    with ray_cluster(environment) as started, pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUANTFLEET_ADDRESS", started.address)
        patch.setenv("RAY_AUTH_TOKEN", started.token)
        for _ in range(2):
            started.tell("add")
        yield started


class Job:
    def __init__(self, recipe, expected, store, proxy):
        self.store, self.proxy, self.expected = store, proxy, expected
        self.command = ["submit", "quantize", "--recipe", str(recipe), "--store", store]

    def run(self, *more, exit_code=0):
        return cli_json(*self.command, *more, exit_code=exit_code)

    def ask(self, command, *arguments, exit_code=0):
        return cli_json(command, *arguments, "--store", self.store, exit_code=exit_code)

    def check(self, result):
        assert release_digests(result["release"]) == self.expected
        prefix = self.store.removeprefix("s3:/")
        results = [
            count for path, count in self.proxy.written.items() if path.startswith(f"{prefix}/results/")
        ]
        assert set(results) == {1}, "A finished result was computed again"


@pytest.fixture
def job(recipe, inline_bytes, s3_uri, proxy, cluster):
    yield Job(recipe, inline_bytes, s3_uri, proxy)
    proxy.meddle = lambda *_: None


def kill_all(processes):
    assert processes
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    return DROP


def test_a_driver_killed_while_it_publishes(job, cluster):
    def kill_the_driver(method, path):
        if method == "PUT" and path.endswith("/release-manifest.json") and once.acquire(blocking=False):
            return kill_all(cluster.processes("jobs.detached"))
        return None

    once, job.proxy.meddle = threading.Lock(), kill_the_driver
    lost = job.run(exit_code=1)
    assert lost["status"] == job.ask("status", lost["job"])["status"] == "lost"
    assert published(job.store) == []
    job.check(job.ask("retry", lost["job"]))


def test_s3_errors_a_stalled_upload_and_a_killed_worker_cost_nothing_and_no_secret_is_kept(job, cluster):
    rng, stalled, killed = random.Random(0), threading.Lock(), threading.Lock()
    unheard = {"uploadId": threading.Lock(), "latest.json": threading.Lock()}

    def meddle(method, path):
        if "partNumber=2" in path and stalled.acquire(blocking=False):
            time.sleep(S3_TIMEOUT + 1)
            return DROP
        if method == "PUT" and "/results/quantize/" in path and killed.acquire(blocking=False):
            return kill_all(cluster.processes("ray::quantize"))
        if method in ("POST", "PUT") and "partNumber" not in path:
            for text, once in unheard.items():
                if text in path and once.acquire(blocking=False):
                    return DROP_ANSWER
        return rng.choice([500, 503, DROP]) if rng.random() < 0.04 else None

    job.proxy.meddle = meddle
    result = job.run()
    job.check(result)
    assert all(lock.locked() for lock in (stalled, killed, *unheard.values()))
    assert result["changed"]
    assert any("lost its worker" in line for line in job.ask("logs", result["job"])["lines"])

    store, headers = open_store(job.store), {"Authorization": f"Bearer {cluster.token}"}
    kept = b"".join(
        store.read(entry.key) for entry in store.entries() if entry.key.endswith((".json", ".txt"))
    )
    kept += httpx2.get(f"{cluster.address}/api/jobs/", headers=headers).content
    assert result["job"].encode() in kept
    assert cluster.token.encode() not in kept
    assert b"quantfleet-test-secret" not in kept


def test_a_full_store_then_detaching_and_cancelling_then_two_submits_racing(job):
    job.proxy.meddle = lambda method, path: 507 if "partNumber=2" in path else None
    assert "is full" in job.run(exit_code=1)["error"]
    assert published(job.store) == []

    held, resume = threading.Event(), threading.Event()

    def hold_the_upload(method, path):
        if "partNumber=2" in path and not resume.is_set():
            held.set()
            resume.wait(S3_TIMEOUT)
            return DROP
        return None

    job.proxy.meddle = hold_the_upload
    client = subprocess.Popen(
        [*COMMAND, *job.command, "--json"],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        # A test run that was started in the background ignores Ctrl-C, and its children would too.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_for(held.is_set, "the upload")
    client.send_signal(signal.SIGINT)
    detached = json.loads(client.communicate()[0])
    assert (client.returncode, detached["status"]) == (0, "running")
    assert job.ask("cancel", detached["job"])["status"] == "cancelled"
    resume.set()
    assert published(job.store) == []

    started = [job.run("--detach") for _ in range(2)]
    for each in started:
        assert each["status"] == "pending"
        assert "Job succeeded" in job.ask("logs", "--follow", each["job"])["lines"][-1]
    first, second = (job.ask("status", each["job"])["result"] for each in started)
    assert first["release"] == second["release"]
    job.check(first)
    assert first["changed"] + second["changed"] == 1


def test_a_wrong_token_secret_address_or_version_is_named(job, cluster, monkeypatch):
    for name, value, cause in [
        ("RAY_AUTH_TOKEN", "wrong", "refused the token"),
        ("AWS_SECRET_ACCESS_KEY", "wrong", "refused the credentials"),
        ("QUANTFLEET_ADDRESS", "ray://127.0.0.1:10001", "must be its dashboard's"),
    ]:
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            assert cause in job.run(exit_code=2)["error"]
    monkeypatch.setattr("jobs.running.launch.our_version", lambda: "99.0")
    assert "This client is quantfleet 99.0, and the cluster has" in job.run(exit_code=2)["error"]


def test_doctor_sees_the_store_and_the_gpus(job):
    checks = {check["name"]: check for check in job.ask("doctor")["checks"]}
    assert {checks[name]["status"] for name in ("store", "conditional writes", "cluster")} == {"passed"}
    assert checks["GPUs"]["detail"] == "Ray counts 2."
    assert cli("doctor", "--store", "s3://no-such-bucket").exit_code == 1


def test_doctor_tries_each_gpu_node_and_finds_that_these_gpus_are_only_logical(job):
    if torch.cuda.is_available():
        pytest.skip("these nodes would find a real GPU")
    nodes = job.ask("doctor", "--gpu", exit_code=1)["gpu_nodes"]
    assert len({node["node"] for node in nodes}) == 2, nodes
    assert all(node["error"].startswith("No GPU can be used") for node in nodes)


def test_a_nightly_keeps_both_nodes_busy_across_models_and_survives_losing_one(
    job, cluster, small_data, no_plot, tmp_path
):
    families = {"llama": "smollm", "qwen3_moe": "qwen2", "gpt2": "gpt-2", "granite": "smollm"}
    models = [str(make_model(tmp_path / name, name, tokenizer)) for name, tokenizer in families.items()]
    (file := tmp_path / "nightly.yaml").write_text(
        yaml.dump({"models": models, "variants": "Q4_K_M", **small_data})
    )
    held, removed = set(), threading.Event()

    def remove_a_node_while_both_work(method, path):
        """A node runs one task at a time, and one that verifies writes one result."""
        is_result = method == "PUT" and ("/results/" if held else "/results/verify/") in path
        if not is_result or removed.is_set():
            return None
        held.add(path)
        if len(held) == 2 and once.acquire(blocking=False):
            cluster.tell("remove")
            removed.set()
        removed.wait(S3_TIMEOUT)
        return DROP

    once, job.proxy.meddle = threading.Lock(), remove_a_node_while_both_work
    result = job.ask("submit", "nightly", file)
    lines = job.ask("logs", result["job"])["lines"]
    assert removed.is_set() and any("lost its worker" in line for line in lines)

    ran = [
        found.groups() for line in lines if (found := re.search(r" of (\w+): [\d.]+ s on node (\w+)", line))
    ]
    order = [model for model, _ in ran]
    first_to_end = max(set(order), key=order[::-1].index)
    meanwhile = ran[: len(order) - order[::-1].index(first_to_end)]
    assert len({node for model, node in meanwhile if model != first_to_end}) == 2

    stages = job.ask("status", result["job"])["stages"]
    assert [len(stages[stage]["nodes"]) for stage in ("calibrate", "collect", "quantize")] == [2, 2, 2]
    for stage in ("collect", "evaluate"):  # Each model has one task that only adds up results.
        assert stages[stage]["gpu_tasks"] == stages[stage]["ran"] - len(models)
    assert stages["export"]["gpu_tasks"] == 0
    assert manifest_of(result["models"][0]["release"]).device == "cuda"

    inline = jobs.submit_nightly(file, store=tmp_path / "store", address="inline")
    assert [release_digests(each["release"]) for each in result["models"]] == [
        release_digests(each.release) for each in inline.models
    ]
