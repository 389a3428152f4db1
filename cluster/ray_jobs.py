"""Starts drivers on a cluster through the Ray Jobs API.

It speaks the documented REST API itself: Ray's client has no timeouts, and lets RAY_ADDRESS override the
address that it is given.
"""

import logging
import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx2

from cluster.embedded import WORKER_ENVIRONMENT, keeping_our_signals
from cluster.errors import InputError, Unavailable

_TIMEOUT = httpx2.Timeout(60, connect=10)


@dataclass(frozen=True)
class DriverEnd:
    exit_code: int | None
    last_words: str


def _token() -> str:
    if token := os.environ.get("RAY_AUTH_TOKEN"):
        return token.strip()
    with suppress(OSError, UnicodeDecodeError):
        path = os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray/auth_token"
        return Path(path).read_text().strip()
    return ""


def normalize_address(address: str) -> str:
    try:
        parts = urlsplit(address if "://" in address else f"http://{address}")
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or "@" in address or "?" in address or not address.isprintable() or " " in address:
        raise InputError(
            "The cluster's address must be its dashboard's, such as http://127.0.0.1:8265, with no "
            "credentials in it. The token goes in RAY_AUTH_TOKEN."
        )
    return parts.geturl().rstrip("/")


class RayJobs:
    def __init__(self, address: str) -> None:
        self.address = normalize_address(address)
        token = _token()
        if not token.isascii() or not token.isprintable():
            raise InputError("The Ray token holds characters that no token has. Check RAY_AUTH_TOKEN.")
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}

    def _request(self, method: str, path: str, body: dict[str, Any] | None = None) -> dict[str, Any] | None:
        try:
            url = self.address + path
            response = httpx2.request(method, url, headers=self._headers, json=body, timeout=_TIMEOUT)
        except httpx2.HTTPError as error:
            raise Unavailable(
                f"Cannot reach the cluster at {self.address} ({type(error).__name__}). "
                "Check --address: it is the dashboard's, usually on port 8265."
            ) from None
        if response.status_code in (401, 403):
            problem = "refused the token" if self._headers else "needs a token"
            raise InputError(
                f"The cluster at {self.address} {problem}. Set RAY_AUTH_TOKEN to the cluster's own."
            )
        if response.status_code == 404:
            return None
        with suppress(ValueError):
            if response.is_success and isinstance(answer := response.json(), dict):
                return answer
        raise Unavailable(
            f"{self.address} did not answer as Ray does (HTTP {response.status_code}): {response.text[:200]}"
        )

    def check_access(self) -> str:
        """Prove that the cluster answers and takes the token. Returns its version of Ray."""
        try:
            answer = self._request("GET", "/api/version")
            self._request("GET", "/api/jobs/quantfleet-access-check")
        except Unavailable as error:
            raise InputError(str(error)) from None
        if not answer or "ray_version" not in answer:
            raise InputError(f"{self.address} is not a Ray dashboard. Check --address.")
        return answer["ray_version"]

    def submit(self, job: str, python_arguments: Sequence[str]) -> None:
        """There is no runtime environment: Ray shows one to anybody who has the token."""
        entrypoint = f'exec "${{QUANTFLEET_PYTHON:-python}}" {shlex.join(python_arguments)}'
        self._request("POST", "/api/jobs/", {"entrypoint": entrypoint, "submission_id": job})

    def driver_end(self, job: str) -> DriverEnd | None:
        """None while the driver is starting or running."""
        details = self._request("GET", f"/api/jobs/{job}")
        if details is None:
            return DriverEnd(None, "The cluster no longer knows the job; its head may have restarted.")
        if details["status"] in ("PENDING", "RUNNING"):
            return None
        log = (self._request("GET", f"/api/jobs/{job}/logs") or {}).get("logs", "")
        lines = filter(str.strip, log.splitlines())
        said = [line for line in lines if not line.startswith("Running entrypoint")]
        return DriverEnd(details.get("driver_exit_code"), said[-1] if said else details.get("message") or "")

    def nodes(self) -> list[dict[str, float]]:
        """The resources of each live node."""
        answer = self._request("GET", "/api/v0/nodes?limit=10000") or {}
        listed = answer.get("data", {}).get("result", {}).get("result", [])
        return [node["resources_total"] for node in listed if node["state"] == "ALIVE"]


@contextmanager
def joined_cluster() -> Iterator[None]:
    """Connect a driver that the Jobs API started to its own cluster."""
    import ray

    with keeping_our_signals():
        ray.init(
            address="auto",
            log_to_driver=False,
            logging_level=logging.ERROR,
            runtime_env={"env_vars": WORKER_ENVIRONMENT},
        )
    try:
        yield
    finally:
        ray.shutdown()
