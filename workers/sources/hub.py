"""Models and data sets on the Hugging Face Hub. Weights are read by range, or from its local cache."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import httpx2
import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

from cluster.errors import InputError, Unavailable
from workers.sources.source import RemoteFile

SCHEME = "hf://"
_TIMEOUT_SECONDS = 60
_EXPIRED = (400, 401, 403, 404, 410)  # Content servers differ in how they refuse an old signature.


@contextmanager
def _explain_errors(repo: str) -> Iterator[None]:
    try:
        yield
    except errors.HFValidationError:
        raise InputError(f"{repo} is not a folder, an s3:// URI or a Hub id such as OWNER/NAME.") from None
    except errors.GatedRepoError:
        raise InputError(
            f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, then set HF_TOKEN."
        ) from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status not in (400, 401, 403, 404):
            raise Unavailable(f"The Hugging Face Hub answered HTTP {status} for {repo}.") from None
        raise InputError(
            f"{repo} was not found: it is no folder, and the Hugging Face Hub answered HTTP {status}. "
            "Check the name and revision. For a private or gated model, set HF_TOKEN."
        ) from None
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled, httpx2.HTTPError) as error:
        if constants.HF_HUB_OFFLINE:
            raise InputError(f"{repo} is not in the Hub's local cache, and HF_HUB_OFFLINE is set.") from None
        raise Unavailable(
            f"Cannot reach the Hugging Face Hub for {repo} ({type(error).__name__}). "
            "Check the network, or give a folder as the model."
        ) from None


def _address(repo: str) -> dict[str, Any]:
    if repo.startswith("datasets/") and repo.count("/") == 2:
        return {"repo_id": repo.removeprefix("datasets/"), "repo_type": "dataset"}
    return {"repo_id": repo}


def _parse(location: str) -> tuple[str, dict[str, Any]]:
    """A file's repository, and the arguments by which huggingface_hub's functions find the file."""
    repo, _, rest = location.removeprefix(SCHEME).partition("@")
    commit, _, name = rest.partition("/")
    return repo, _address(repo) | {"filename": name, "revision": commit}


def _cached_path(file: dict[str, Any]) -> Path | None:
    path = hub.try_to_load_from_cache(**file)
    return Path(path) if isinstance(path, str) else None


class _Resolver:
    """Asks the Hub where one file is served from, as seldom as it can: the Hub limits such requests."""

    def __init__(self, url: str) -> None:
        self.url, self._lock = url, threading.Lock()
        self._found: hub.HfFileMetadata | None = None

    def resolve(self, expired: hub.HfFileMetadata | None = None) -> hub.HfFileMetadata:
        """Threads that find the same answer expired share one new request."""
        with self._lock:
            if self._found is None or self._found is expired:
                # The client's own Accept asks for a description of a Xet file, which comes with no address.
                self._found = hub.get_hf_file_metadata(
                    self.url, headers={"Accept": "*/*"}, timeout=_TIMEOUT_SECONDS, retry_on_errors=True
                )
            return self._found


_resolvers: dict[str, _Resolver] = {}


def _resolver(file: dict[str, Any]) -> _Resolver:
    url = hub.hf_hub_url(**file)
    return _resolvers.setdefault(url, _Resolver(url))


def _repo_info(repo_id: str, revision: str | None, repo_type: str = "model") -> dict[str, Any]:
    """The client's own `repo_info` gives up at the first 429. This waits for as long as the Hub asks."""
    url = f"{constants.ENDPOINT}/api/{repo_type}s/{repo_id}"
    url += f"/revision/{quote(revision, safe='')}" if revision else ""
    # Without a network, the user should hear so at once.
    response = http_backoff(
        "GET",
        url,
        headers=build_hf_headers(),
        timeout=_TIMEOUT_SECONDS,
        follow_redirects=True,
        retry_on_exceptions=(),
    )
    hf_raise_for_status(response)
    return response.json()


class HubRepository:
    """One commit of one repository."""

    def __init__(self, model: str) -> None:
        self.repo, _, revision = model.partition("@")
        address: dict[str, Any] = _address(self.repo) | {"revision": revision or None}
        with _explain_errors(model):
            hub.utils.validate_repo_id(address["repo_id"])
            if constants.HF_HUB_OFFLINE:
                # The pattern matches nothing, so that a snapshot with only some of its files will do.
                snapshot = Path(hub.snapshot_download(**address, allow_patterns="/"))
                self.commit = snapshot.name
                self.names = sorted(path.name for path in snapshot.iterdir() if path.is_file())
            else:
                info = _repo_info(**address)
                self.commit = str(info["sha"])
                self.names = sorted(file["rfilename"] for file in info.get("siblings") or [])

    def describe(self, name: str) -> RemoteFile:
        location = f"{SCHEME}{self.repo}@{self.commit}/{name}"
        _, file = _parse(location)
        with _explain_errors(self.repo):
            if path := _cached_path(file):
                # Only the first link names the ETag: Xet adds a second, to a file named by its own hash.
                size, etag = path.stat().st_size, path.readlink().name if path.is_symlink() else ""
            else:
                metadata = _resolver(file).resolve()
                size, etag = metadata.size or 0, metadata.etag or ""
        sha256 = etag if re.fullmatch(r"[0-9a-f]{64}", etag) else None
        return RemoteFile(name=name, location=location, size=size, stamp=self.commit, sha256=sha256)


def download(location: str) -> bytes:
    """A small file, through the Hub's local cache."""
    repo, file = _parse(location)
    with _explain_errors(repo):
        return Path(_cached_path(file) or hub.hf_hub_download(**file)).read_bytes()


def read_hub_range(location: str, start: int, length: int) -> bytes:
    repo, file = _parse(location)
    if path := _cached_path(file):
        with path.open("rb") as cached:
            cached.seek(start)
            return cached.read(length)
    if length == 0:
        return b""
    resolver = _resolver(file)

    def get(url: str) -> httpx2.Response:
        # Only the Hub itself is shown the token. httpx drops it at any redirect that leaves the Hub.
        is_hub = urlsplit(url)[:2] == urlsplit(resolver.url)[:2]
        headers = build_hf_headers(token=None if is_hub else False)
        headers["Range"] = f"bytes={start}-{start + length - 1}"
        return http_backoff("GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS)

    with _explain_errors(repo):
        response = get((found := resolver.resolve()).location)
        if response.status_code in _EXPIRED:
            response = get(resolver.resolve(expired=found).location)
    if not response.is_success:
        raise Unavailable(
            f"{response.url.host}, which serves {file['filename']} of {repo}, answered HTTP "
            f"{response.status_code}. Check that the network allows that host, then run again."
        )
    # A mirror that ignores ranges sends the whole file.
    return response.content if response.status_code == 206 else response.content[start : start + length]
