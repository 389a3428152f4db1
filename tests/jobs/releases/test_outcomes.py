"""How jobs and nightlies end. Planning and building are replaced by manifests."""

import json
import logging
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from jobs import QuantfleetError
from jobs.planner.request import Inputs
from jobs.releases.outcome import job_result
from jobs.running.submission import Submission
from tests.support.releases import (
    FAILED,
    GOLDEN,
    HOSTILE,
    changed,
    manifest,
    quality,
    release,
    rendered,
    variant,
    visible_text,
)
from tests.support.runs import cli, cli_json

SECRET = "T000-very-secret"


@pytest.fixture
def submit(store, monkeypatch, tmp_path, no_plot):
    """Submits a job in which each model comes to the given manifest or error."""

    def run(kind, *flags, **outcomes):
        def pin(recipe, *_):
            return Inputs(SimpleNamespace(name=recipe.model), {})

        def build(plan, runner, monitor):
            outcome = outcomes[name := plan.inputs.request.name]
            if isinstance(outcome, Exception):
                raise outcome
            yield from ()
            return job_result(store, monitor.job, release(store, changed(outcome, name=name)))

        requests = [SimpleNamespace(name=name) for name in outcomes]
        monkeypatch.setattr("jobs.api.pin", pin)
        monkeypatch.setattr("jobs.api.make_plan", lambda inputs: SimpleNamespace(inputs=inputs))
        monkeypatch.setattr("jobs.running.launch.store_submission", lambda *_, **__: None)
        submission = Submission.model_construct(requests=requests, refused=[])
        monkeypatch.setattr("jobs.running.execute.load_submission", lambda *_: submission)
        monkeypatch.setattr("jobs.running.execute.build", build)
        (tmp_path / "nightly.yaml").write_text(json.dumps({"models": list(outcomes)}))
        what = [tmp_path / "nightly.yaml"] if kind == "nightly" else ["--model", *outcomes]
        return cli("submit", kind, *what, "--store", store.uri, *flags)

    return run


@pytest.fixture
def webhook(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.posts.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            if server.status:
                self.send_response(server.status)
                self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.status = [], 200
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("QUANTFLEET_WEBHOOK", f"http://127.0.0.1:{server.server_port}/{SECRET}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


def measured(content, kl, **fields):
    return manifest(variant(content=content, quality=quality(kl), **fields))


def test_a_refused_job_exits_3_and_still_shows_its_release(store, submit):
    result = submit("quantize", tiny=(made := measured(b"bad", 0.9, checks=[FAILED])))
    assert result.exit_code == 3 and FAILED.detail in result.stderr
    assert (
        "0.90000" in result.stdout
        and f"Release (refused): {store.uri}/releases/tiny/{made.id}" in result.stdout
    )
    (job,) = cli_json("list", "--store", store.uri)["jobs"]
    assert (job["status"], job["release"].endswith(made.id)) == ("refused", True)
    assert FAILED.detail in cli("status", job["job"], "--store", store.uri).stdout
    assert cli_json("logs", "--follow", job["job"], "--store", store.uri)["status"] == "refused"
    assert "nothing to cancel" in cli_json("cancel", job["job"], "--store", store.uri, exit_code=2)["error"]


def test_the_summary_gives_each_change_against_the_release_before(submit):
    first = measured(b"1234", 0.1)
    assert submit("nightly", same=first, better=first, worse=first, moved=first).exit_code == 0
    other_text = changed(
        measured(b"4321", 0.3), evaluation=changed(GOLDEN.evaluation, tokens_sha256="0" * 64)
    )
    night = {"better": measured(b"123456", 0.08), "worse": measured(b"12", 0.9, checks=[FAILED])}
    result = json.loads(
        submit("nightly", "--json", same=first, moved=other_text, added=first, **night).stdout
    )
    assert (result["status"], result["exit_code"]) == ("refused", 3)
    page = visible_text(Path(result["files"][1]).read_text())
    for fact in (
        "1 refused, 3 built, 1 unchanged",
        f"worse refused {night['worse'].id} {first.id}",
        FAILED.detail,
        "worse Q4_K_M 2 B -2 B 0.90000 +0.80000",
        "better Q4_K_M 6 B +2 B 0.08000 -0.02000",
        "moved Q4_K_M 4 B same 0.30000 not comparable",
        "added Q4_K_M 4 B new 0.10000 new",
        "same Q4_K_M 4 B same 0.10000 same",
    ):
        assert fact in page


def test_a_failure_outranks_a_refusal_and_its_text_stays_text(submit, webhook):
    models = {"broken": QuantfleetError(HOSTILE), "bad": manifest(variant(checks=[FAILED]))}
    result = json.loads(submit("nightly", "--json", **models).stdout)
    assert (result["status"], result["exit_code"], result["warnings"]) == ("failed", 1, [])
    kinds = {token.type for token in rendered(Path(result["files"][1]).read_text())}
    assert not kinds & {"html_inline", "html_block", "link_open", "image", "fence", "strong_open"}
    ((path, body),) = webhook.posts
    stored = json.loads(Path(result["files"][0]).read_text())
    assert (path, body["summary"] | {"checksum": stored["checksum"]}) == (f"/{SECRET}", stored)
    assert "1 failed, 1 refused" in body["text"] and "<" not in body["text"]


@pytest.mark.parametrize("fault", [500, 302, None, f"no-scheme/{SECRET}", f"http://[{SECRET}"])
def test_a_failed_delivery_is_a_warning_that_keeps_the_secret(
    store, submit, webhook, monkeypatch, caplog, fault
):
    if isinstance(fault, str):
        monkeypatch.setenv("QUANTFLEET_WEBHOOK", fault)
    webhook.status = fault  # None hangs up.
    with caplog.at_level(logging.DEBUG):
        result = submit("nightly", tiny=manifest())
    assert result.exit_code == 0 and "did not reach the webhook" in result.stderr
    stored = b"".join(store.read(entry.key) for entry in store.entries()).decode()
    assert SECRET not in stored + result.output + caplog.text
