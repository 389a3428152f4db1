"""A runtime's HTTP server, on loopback and behind a key, for the length of a `with` block."""

import secrets
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2

from cluster import settings
from cluster.errors import QuantfleetError
from workers.runtimes.runtime import Child, running

_HOST = "127.0.0.1"


class Refused(QuantfleetError):
    """A server that is still running answered a request with an error."""


def timeout_seconds() -> float:
    """Seconds that a runtime may take to start, to load one checkpoint, or to answer."""
    return settings.seconds("QUANTFLEET_RUNTIME_TIMEOUT", 1800)


@dataclass(frozen=True)
class Server:
    name: str
    child: Child
    client: httpx2.Client
    start_seconds: float

    def request(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        try:
            response = self.client.request("GET" if body is None else "POST", path, json=body)
        except httpx2.HTTPError as error:
            with suppress(subprocess.TimeoutExpired):
                self.child.process.wait(2)  # Its socket closes a moment before it has ended.
            ended = self.child.process.poll() is not None
            what = self.child.ending() if ended else f"gave no answer ({type(error).__name__})"
            raise QuantfleetError(f"{self.name} {what} at {path}:\n{self.child.log_tail()}") from None
        if response.is_success:
            return response.json()
        try:
            reason = str(response.json()["error"]["message"])
        except (ValueError, KeyError, TypeError):
            reason = response.text
        message = f"{self.name} answered {path} with status {response.status_code}: {reason[:500]}"
        if response.is_server_error:
            raise QuantfleetError(f"{message}\n{self.child.log_tail()}")
        raise Refused(message)


@contextmanager
def serving(
    name: str, command: Sequence[str | Path], environment: Mapping[str, str], key_variable: str, scratch: Path
) -> Iterator[Server]:
    """The address goes last on the command line. The key does not go there, where any user can read it."""
    key, port, limit = secrets.token_hex(24), _free_port(), timeout_seconds()
    started = time.monotonic()
    command = [*command, "--host", _HOST, "--port", str(port)]
    url, headers = f"http://{_HOST}:{port}", {"Authorization": f"Bearer {key}"}
    with (
        running(command, {**environment, key_variable: key}, scratch) as child,
        httpx2.Client(base_url=url, headers=headers, timeout=limit, trust_env=False) as client,  # No proxy.
    ):
        while not _is_healthy(client):
            if child.process.poll() is not None:
                raise QuantfleetError(f"{name} {child.ending()} before it was ready:\n{child.log_tail()}")
            if time.monotonic() - started > limit:
                raise QuantfleetError(
                    f"{name} was not ready after {limit:g} s. QUANTFLEET_RUNTIME_TIMEOUT can allow it more.\n"
                    f"{child.log_tail()}"
                )
            time.sleep(0.05)
        yield Server(name, child, client, time.monotonic() - started)


def _is_healthy(client: httpx2.Client) -> bool:
    try:
        return client.get("/health", timeout=2).is_success
    except httpx2.HTTPError:
        return False


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((_HOST, 0))
        return probe.getsockname()[1]
