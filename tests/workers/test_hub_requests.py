"""Weights read by range from a mock of the Hub, which redirects to a content server on another port."""

import random
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from cluster.errors import InputError, Unavailable
from cluster.store import base
from workers.sources import hub as hub_source
from workers.sources.files import find_file, stream_file

COMMIT, TOKEN, WEIGHTS = "a" * 40, "hf_secret", random.Random(0).randbytes(20_500)
LOCATION = f"hf://owner/tiny@{COMMIT}/model.safetensors"


@contextmanager
def serving(answer):
    """`answer` takes a request, and gives a status, headers and a body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = answer(self)
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 32

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Signatures count up from 1, and those below `oldest_valid` have expired."""
    state = SimpleNamespace(resolved=0, oldest_valid=1, redirects=True, token=TOKEN, content_tokens=[])
    state.is_busy = lambda request: False
    about = {"X-Repo-Commit": COMMIT, "X-Linked-Etag": "b" * 64, "X-Linked-Size": len(WEIGHTS)}

    def ranged(request):
        first, last = map(int, request.headers.get("Range", "bytes=0-0").removeprefix("bytes=").split("-"))
        return 206, about, WEIGHTS[first : last + 1]

    def content(request):
        state.content_tokens.append(request.headers["Authorization"])
        return ranged(request) if int(request.path.split("=")[1]) >= state.oldest_valid else (403, {}, b"")

    def front(request):
        if request.headers["Authorization"] != f"Bearer {state.token}":
            return 403, {"X-Error-Code": "GatedRepo"}, b""
        if state.is_busy(request):
            return 429, {"Retry-After": 7}, b""
        if request.path.startswith("/api/"):
            return 200, {}, b'{"id": "owner/tiny", "sha": "%s"}' % COMMIT.encode()
        state.resolved += 1
        if request.headers["Accept"] == "application/vnd.xet-fileinfo+json":
            return 200, about, b"{}"
        signed = {"Location": f"{content_url}/weights?signature={state.resolved}"}
        return (302, about | signed, b"") if state.redirects else ranged(request)

    with serving(content) as content_url, serving(front) as url:
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(tmp_path)}
        for name, value in (settings | {"ENDPOINT": url, "HF_HUB_OFFLINE": False}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setattr(hub_source, "_resolvers", {})
        monkeypatch.setattr(base, "CHUNK_BYTES", 1000)
        yield state


def test_a_process_resolves_a_file_once_and_shows_the_token_only_to_the_hub(hub):
    file = find_file(LOCATION)
    assert (b"".join(stream_file(file)), hub.resolved) == (WEIGHTS, 1)
    hub_source._resolvers.clear()  # As in a worker, whose streams all begin at once.
    assert (b"".join(stream_file(file)), hub.resolved) == (WEIGHTS, 2)
    assert hub.content_tokens == [None] * 2 * 21


def test_an_expired_address_is_resolved_once_more(hub):
    chunks = stream_file(find_file(LOCATION))
    first = next(chunks)
    hub.oldest_valid = 2
    assert (first + b"".join(chunks), hub.resolved) == (WEIGHTS, 2)


def test_a_mirror_that_serves_files_itself_gets_the_token(hub):
    hub.redirects = False
    assert b"".join(stream_file(find_file(LOCATION))) == WEIGHTS


def test_a_refusal_names_who_refused(hub):
    hub.oldest_valid = 99
    with pytest.raises(
        Unavailable, match=r"which serves model\.safetensors of owner/tiny, answered HTTP 403"
    ):
        hub_source.read_hub_range(LOCATION, 0, 10)
    assert hub.resolved == 2
    hub.token = "another"
    with pytest.raises(InputError, match="is gated"):
        hub_source.read_hub_range(LOCATION, 0, 10)


def test_every_kind_of_request_waits_for_as_long_as_a_busy_hub_asks(hub, monkeypatch):
    seen, waits = [], []
    hub.redirects = False
    hub.is_busy = lambda request: seen.append((request.command, request.path[:5])) or len(seen) % 2
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=waits.append))
    assert hub_source.read_hub_range(find_file(LOCATION).location, 0, 9) == WEIGHTS[:9]
    assert set(seen) == {("GET", "/api/"), ("HEAD", "/owne"), ("GET", "/owne")}
    assert len(waits) == 3 and min(waits) >= 7
