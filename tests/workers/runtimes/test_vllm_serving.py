"""Serving, against a mock. One test, which must be asked for, serves a real model with a real vLLM."""

import json
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from pydantic import ValidationError

from benchmarks.checkpoints import download_checkpoint
from cluster.errors import InputError, QuantfleetError
from tests.support.models import SMOLLM
from tests.support.vllm import plugin_wheel, vllm_at
from workers.runtimes.canaries import Canary
from workers.runtimes.runtime import Runtime
from workers.runtimes.vllm import check_flags, serve

MEDIA = [
    {"type": "text", "text": "What are these?"},
    {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
    {"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}},
    {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}},
]


def canary(content, **settings):
    return Canary(messages=[{"role": "user", "content": content}], **settings)


@pytest.fixture
def mock(tmp_path):
    python, script = tmp_path / "python", Path(__file__).with_name("mock_vllm.py")
    real = shlex.quote(sys.executable)
    python.write_text(
        f'#!/bin/sh\n[ "$1" = -m ] && exec {real} {shlex.quote(str(script))} "$@"\nexec {real} "$@"\n'
    )
    python.chmod(0o755)
    return Runtime("vLLM", "0.35.0", python)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def assert_all_ended(folder):
    server, engine = map(int, (folder / "pids").read_text().split())
    eventually(lambda: not is_running(server) and not is_running(engine))


def test_a_private_server_answers_each_canary_and_is_ended(mock, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,7")
    canaries = [
        canary(MEDIA, expect="WHAT are", chat_template_kwargs={"enable_thinking": False}),
        canary("refuse"),
    ]
    plugin = {"plugins": ["tiny"], "wheels": [plugin_wheel(tmp_path, "")]}
    served = serve(mock, tmp_path, canaries, flags=["--served-model-name", "a b; c"], gpus=[1, 2], **plugin)
    answer, refused = served.answers
    report = json.loads(answer.text)
    assert report["request"] == {
        "model": "served-name",
        "messages": [{"role": "user", "content": MEDIA}],
        "max_tokens": 64,
        "chat_template_kwargs": {"enable_thinking": False},
        "temperature": 0,
        "repetition_penalty": 1.0,
    }
    assert report["arguments"][-14:-1] == [
        *("--max-model-len", "auto", "--tensor-parallel-size", "2"),
        *("--max-num-seqs", "4", "--gpu-memory-utilization", "0.9"),
        *("--served-model-name", "a b; c", "--host", "127.0.0.1", "--port"),
    ]
    environment = report["environment"]
    assert environment["VLLM_API_KEY"] not in " ".join(report["arguments"])
    assert (environment["CUDA_VISIBLE_DEVICES"], environment["VLLM_PLUGINS"]) == ("5,7", "tiny")
    assert "AWS_SECRET_ACCESS_KEY" in os.environ.keys() - environment.keys()
    assert report["has_plugin"]
    assert not Path(environment["PYTHONPATH"]).exists()
    assert canaries[0].is_met_by(answer)
    assert not canary("", expect="Paris").is_met_by(answer)
    assert "not a multimodal model" in refused.refusal
    assert not canaries[1].is_met_by(refused)
    assert served.weights_bytes == 3 * 2**30
    assert_all_ended(tmp_path)


def test_a_model_with_recurrent_layers_starts_unless_the_recipe_asks_for_too_many_sequences(mock, tmp_path):
    (tmp_path / "mamba-blocks").write_text("200")
    assert serve(mock, tmp_path, [canary("hello")], gpus=[0]).answers[0].stopped
    with pytest.raises(QuantfleetError, match=r"max_num_seqs \(256\) exceeds"):
        serve(mock, tmp_path, [], flags=["--max-num-seqs", "256"], gpus=[0])


def test_a_failure_to_start_quotes_its_first_cause(mock, tmp_path):
    with pytest.raises(
        QuantfleetError, match=r"(?s)code 1 before it was ready.*ValueError: No room.*Engine core"
    ):
        serve(mock, tmp_path, [], flags=["--too-large"])
    assert_all_ended(tmp_path)


def test_a_crash_is_quoted(mock, tmp_path):
    with pytest.raises(QuantfleetError, match=r"(?s)exited with code 1.*illegal memory access"):
        serve(mock, tmp_path, [canary("crash")])
    assert_all_ended(tmp_path)


def test_a_server_that_is_never_ready_is_given_up(mock, tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTFLEET_RUNTIME_TIMEOUT", "0.1")
    mock.program.write_text("#!/bin/sh\nexec sleep 60\n")
    with pytest.raises(QuantfleetError, match=r"not ready after 0\.1 s"):
        serve(mock, tmp_path, [])


def test_a_worker_that_is_killed_leaves_no_server(tmp_path):
    script = (
        "import os, pathlib, sys, time; from workers.runtimes.runtime import running\n"
        "with running(['sh', '-c', 'sleep 60 & echo $$ $! >new; mv new pids; wait'], os.environ, "
        "pathlib.Path(sys.argv[1])): time.sleep(60)"
    )
    with subprocess.Popen([sys.executable, "-c", script, tmp_path]) as worker:
        eventually((tmp_path / "pids").exists)
        worker.kill()
    assert_all_ended(tmp_path)


@pytest.mark.parametrize(
    "flag", ["--host", "--hos=localhost", "--port=1", "--api_key", "--config", "--uds", "--"]
)
def test_flags_cannot_change_the_address_or_key(mock, tmp_path, flag):
    with pytest.raises(InputError, match="not allowed"):
        serve(mock, tmp_path, [], flags=[flag])


@pytest.mark.parametrize("flag", ["--hf-token", "/home/me/template.jinja", "--chat-template=~/t"])
def test_flags_cannot_publish_a_token_or_a_local_path(flag):
    with pytest.raises(InputError, match="token or a local path"):
        check_flags([flag])


def test_flags_that_only_begin_alike_are_allowed():
    check_flags(
        ["--config-format", "hf", "--model-impl=vllm", "--limit-mm-per-prompt.image", "1", "-tp", "1"]
    )


def test_wrong_plugins_are_refused(mock, tmp_path):
    wheel = plugin_wheel(tmp_path, "")
    with pytest.raises(InputError, match="no vLLM plugin named 'tinny', among: tiny"):
        serve(mock, tmp_path, [], plugins=["tinny"], wheels=[wheel])
    wheel.write_text("a pointer to a file")
    with pytest.raises(InputError, match="cannot be installed as a wheel"):
        serve(mock, tmp_path, [], wheels=[wheel])


def test_media_must_be_inline():
    with pytest.raises(ValidationError, match="data: URL"):
        canary([{"type": "image_url", "image_url": {"url": "cat.png"}}])


def test_a_real_server_answers():
    if not (python := os.environ.get("QUANTFLEET_TEST_VLLM_SERVER")):
        pytest.skip("set QUANTFLEET_TEST_VLLM_SERVER to the Python of a vLLM that can serve here")
    runtime = vllm_at(python)
    folder = download_checkpoint(SMOLLM)
    canaries = [
        canary("What is the capital of France?", expect="Paris", max_tokens=48),
        canary("Tell me a long story.", max_tokens=8),
        canary(MEDIA[:2]),
    ]
    flags = ["--max-model-len", "512", "--enforce-eager", "--kv-cache-memory-bytes", "100000000"]
    served = serve(runtime, folder, canaries, flags=flags, gpus=[0] if torch.cuda.is_available() else [])
    print(served)
    capital, story, picture = served.answers
    assert canaries[0].is_met_by(capital)
    assert capital.stopped
    assert (story.tokens, story.stopped) == (8, False)
    assert "multimodal" in picture.refusal
    assert served.tokens_per_second > 0
