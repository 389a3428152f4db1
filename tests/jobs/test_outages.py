"""S3 and its credentials, when they are away for a while."""

import json
import os
from types import SimpleNamespace

import pytest

from cluster.errors import Unavailable
from cluster.store import open_store
from jobs.graphs.job import draft_job
from tests.support.runs import DATA_FREE
from tests.support.s3_proxy import DROP, s3_proxy


@pytest.fixture
def clock(monkeypatch):
    """Waiting only moves it on."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr("cluster.store.s3.time", clock)
    monkeypatch.setattr("cluster.store.s3._answered", set())
    return clock


@pytest.fixture
def proxy(s3_client, monkeypatch):
    with s3_proxy(int(os.environ["AWS_ENDPOINT_URL"].rpartition(":")[2])) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        yield server


@pytest.mark.parametrize("answer", [DROP, 503])
def test_a_process_that_has_reached_s3_waits_a_minute_for_it(s3_uri, proxy, clock, answer):
    open_store(s3_uri).write("key", [b"value"])
    proxy.meddle = lambda *_: answer if clock.now < 50 else None
    assert [entry.key for entry in open_store(s3_uri).entries()] == ["key"]
    proxy.meddle, start = lambda *_: answer, clock.now
    with pytest.raises(Unavailable, match="run the same command again"):
        open_store(s3_uri).read("key")
    assert 60 <= clock.now - start <= 65


def test_a_job_outlives_20_seconds_without_s3_between_two_drafts(
    unknown_gguf, quantize, s3_uri, proxy, clock, monkeypatch
):
    def draft_in_an_outage(*arguments):
        until = clock.now + 20
        proxy.meddle = lambda *_: DROP if clock.now < until else None
        return draft_job(*arguments)

    monkeypatch.setattr("jobs.running.driver.draft_job", draft_in_an_outage)
    assert quantize(unknown_gguf, "Q8_0", store=s3_uri, **DATA_FREE).changed and clock.now >= 40


def test_credentials_that_cannot_be_fetched_for_a_moment(s3_uri, clock, tmp_path, monkeypatch):
    keys = {
        "AccessKeyId": os.environ["AWS_ACCESS_KEY_ID"],
        "SecretAccessKey": os.environ["AWS_SECRET_ACCESS_KEY"],
    }
    (tmp_path / "keys").write_text(json.dumps(keys | {"Version": 1}))
    (tmp_path / "fetch").write_text(f"cd {tmp_path}; echo >> tries; [ $(wc -l < tries) -gt 4 ] && cat keys")
    (tmp_path / "config").write_text(f"[default]\ncredential_process = sh {tmp_path}/fetch\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    assert open_store(s3_uri).entries() == []
    assert (tmp_path / "tries").read_text() == "\n" * 5
