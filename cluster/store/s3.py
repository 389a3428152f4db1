"""A store under an S3 prefix. Credentials, region and endpoint come from boto3's usual settings."""

import math
import os
import random
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

import boto3
from botocore import exceptions as boto_errors
from botocore.config import Config

from cluster import settings
from cluster.errors import InputError, MissingKey, QuantfleetError, StoreError, Unavailable
from cluster.store.base import CHUNK_BYTES, REMOTE_STREAMS, Chunks, Entry, Store, check_key
from cluster.store.folder import FolderStore

T = TypeVar("T")

_MAX_PARTS = 10_000
# For how long a request is tried again.
_OUTAGE_SECONDS = 60
_FIRST_CONTACT_SECONDS = 0.4  # A wrong endpoint should be a quick error.
_FIRST_CREDENTIALS_SECONDS = 10
_NETWORK_ERRORS = (
    boto_errors.ConnectionError,
    boto_errors.HTTPClientError,
    boto_errors.IncompleteReadError,
    boto_errors.FlexibleChecksumError,
)
_RETRIED_CODES = {"ConditionalRequestConflict", "RequestTimeout", "SlowDown"}
_EXPIRED_CODES = {"ExpiredToken", "TokenRefreshRequired"}
_PROVIDER_ERRORS = (
    boto_errors.CredentialRetrievalError,
    boto_errors.MetadataRetrievalError,
    boto_errors.TokenRetrievalError,
)
_ABOUT_CREDENTIALS = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
_answered: set[tuple[str | None, str]] = set()  # Endpoints and buckets that this process has heard from.


class _ConditionFailed(StoreError):
    pass


class _Setback(NamedTuple):
    message: str
    first_seconds: float = _FIRST_CONTACT_SECONDS  # For how long to try, if the server has never answered.
    delay: float = 0  # That the server asked for.


def _parts(chunks: Chunks, size: int) -> Iterator[bytes]:
    """Regroup into parts of one size, but for the last. Cloudflare R2 takes no others."""
    buffer, is_first = bytearray(), True
    for chunk in chunks:
        buffer += chunk
        while len(buffer) >= size:
            yield bytes(buffer[:size])
            del buffer[:size]
            is_first = False
    if buffer or is_first:
        yield bytes(buffer)


class S3Store(Store):
    is_local = False
    streams = REMOTE_STREAMS

    def __init__(self, uri: str) -> None:
        self.bucket, _, prefix = uri[len("s3://") :].partition("/")
        if not re.fullmatch(r"[\w.-]{3,255}", self.bucket):
            raise InputError(
                "An S3 URI has the form s3://BUCKET/PREFIX. "
                "Credentials go in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, a server in AWS_ENDPOINT_URL."
            )
        self.prefix = f"{check_key(prefix.strip('/'))}/" if prefix.strip("/") else ""
        self.uri = f"s3://{self.bucket}/{self.prefix}".rstrip("/")
        self._place = os.environ.get("AWS_ENDPOINT_URL"), self.bucket

    @cached_property
    def _client(self) -> Any:
        """Making it fetches the credentials."""
        timeout = settings.seconds("QUANTFLEET_S3_TIMEOUT", 60)
        config = Config(
            connect_timeout=min(timeout, 10),
            read_timeout=timeout,
            max_pool_connections=32,
            retries={"total_max_attempts": 1},  # boto3's retries cover neither bodies nor 409.
            # Many S3 servers mishandle boto3's checksums, and every blob has its own.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        try:
            return boto3.session.Session().client("s3", config=config)
        except ValueError as error:
            raise InputError(f"Cannot set up S3 for {self.uri}: {error}") from None

    def _setback(self, key: str, error: Exception) -> _Setback:
        """Raises if another try cannot help."""
        if isinstance(error, (*_PROVIDER_ERRORS, boto_errors.NoCredentialsError)):
            vars(self).pop("_client", None)  # A client that found no credentials never looks again.
            seconds = (
                _FIRST_CREDENTIALS_SECONDS if isinstance(error, _PROVIDER_ERRORS) else _FIRST_CONTACT_SECONDS
            )
            return _Setback(f"Cannot use {self.uri}: {error}. {_ABOUT_CREDENTIALS}", seconds)
        cause, delay = type(error).__name__, ""
        server = (
            urlsplit(self._client.meta.endpoint_url).netloc.rpartition("@")[2]
            if "_client" in vars(self)
            else ""
        )
        if isinstance(error, boto_errors.ClientError):
            if error.response.get("Error", {}).get("Code") in _EXPIRED_CODES:
                vars(self).pop("_client", None)
                return _Setback(f"The credentials for {self.uri} have expired. Renew them")
            _answered.add(self._place)
            if refusal := self._refusal(key, error.response):
                raise refusal from None
            cause = str(error)
            delay = error.response.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("retry-after", "")
        elif not isinstance(error, _NETWORK_ERRORS):
            raise InputError(f"Cannot use {self.uri}: {error}. {_ABOUT_CREDENTIALS}.") from None
        said = f"Cannot reach {self.uri} at {server} ({cause}). Check AWS_ENDPOINT_URL and the network"
        return _Setback(said, delay=min(int(delay), _OUTAGE_SECONDS) if delay.isdecimal() else 0)

    def _retry(self, key: str, request: Callable[[], T]) -> T:
        attempt, failing_since = 0, math.inf
        while True:
            try:
                answer = request()
                _answered.add(self._place)
                return answer
            except (boto_errors.ClientError, boto_errors.BotoCoreError) as error:
                setback = self._setback(key, error)
            failing_since = min(failing_since, time.monotonic())
            patience = _OUTAGE_SECONDS if self._place in _answered else setback.first_seconds
            if time.monotonic() - failing_since >= patience:
                raise Unavailable(f"{setback.message}, then run the same command again.")
            attempt += 1
            time.sleep(max(min(0.1 * 2**attempt, 5) * random.uniform(0.7, 1), setback.delay))

    def _refusal(self, key: str, response: dict[str, Any]) -> QuantfleetError | None:
        """The error to raise for an answer, or None if another try may work."""
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        code = response.get("Error", {}).get("Code", "")
        if code == "NoSuchBucket":
            return InputError(f"The bucket {self.bucket} does not exist. Create it, or correct {self.uri}.")
        if status == 507 or "Quota" in code:
            return StoreError(f"The store {self.uri} is full ({code}). Free some space and run again.")
        if status in (401, 403):
            return InputError(
                f"S3 refused the credentials for {self.locate(key)} ({code}). Check AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, and the bucket's policy."
            )
        if status == 404:
            return MissingKey(f"{self.locate(key)} does not exist.")
        if status in (412, 416):
            return _ConditionFailed(f"{self.locate(key)} changed while it was in use.")
        if (status >= 500 and status != 501) or status == 429 or code in _RETRIED_CODES:
            return None
        return StoreError(f"S3 refused a request for {self.locate(key)}: {code} (HTTP {status}).")

    def _call(self, operation: str, key: str, **arguments: Any) -> dict[str, Any]:
        def request() -> dict[str, Any]:
            method = getattr(self._client, operation)
            answer = method(Bucket=self.bucket, Key=self.prefix + check_key(key), **arguments)
            if "Body" in answer:
                answer["Body"] = answer["Body"].read()
            return answer

        return self._retry(key, request)

    def _list(self, operation: str, field: str, folder: str, **arguments: Any) -> list[dict[str, Any]]:
        """The items under `field`, from every page of a listing."""
        prefix = f"{self.prefix}{check_key(folder)}/" if folder else self.prefix

        def request() -> list[dict[str, Any]]:
            pages = self._client.get_paginator(operation).paginate(
                Bucket=self.bucket, Prefix=prefix, **arguments
            )
            return [item for page in pages for item in page.get(field, [])]

        return self._retry(folder, request)

    def stat(self, key: str) -> Entry | None:
        try:
            head = self._call("head_object", key)
        except MissingKey:
            return None
        return Entry(key, head["ContentLength"], head["LastModified"].timestamp(), head["ETag"])

    def read(self, key: str, start: int = 0, length: int | None = None) -> bytes:
        if length == 0:
            return b""
        end = "" if length is None else start + length - 1
        span = {"Range": f"bytes={start}-{end}"} if start or length else {}
        try:
            return self._call("get_object", key, **span)["Body"]
        except _ConditionFailed:
            return b""  # The range starts past the end, where a file also gives nothing.

    def read_versioned(self, key: str) -> tuple[bytes, str]:
        answer = self._call("get_object", key)
        return answer["Body"], answer["ETag"]

    def write(self, key: str, chunks: Chunks, *, durable: bool = True, size: int | None = None) -> None:
        parts = _parts(chunks, max(CHUNK_BYTES, math.ceil((size or 0) / _MAX_PARTS)))
        first, second = next(parts), next(parts, None)
        if second is None:
            self._call("put_object", key, Body=first)
            return
        upload = self._call("create_multipart_upload", key)["UploadId"]
        try:
            self._upload_parts(key, upload, chain([first, second], parts))
        except BaseException:
            with suppress(QuantfleetError):
                self._call("abort_multipart_upload", key, UploadId=upload)
            raise

    def _upload_parts(self, key: str, upload: str, parts: Iterator[bytes]) -> None:
        sizes = []

        def send(numbered: tuple[int, bytes]) -> dict[str, Any]:
            number, part = numbered
            if number > _MAX_PARTS:
                raise StoreError(
                    f"{self.locate(key)} is larger than expected, and needs more than S3's "
                    f"{_MAX_PARTS:,} parts. Split it into smaller files."
                )
            sizes.append(len(part))
            answer = self._call("upload_part", key, UploadId=upload, PartNumber=number, Body=part)
            return {"PartNumber": number, "ETag": answer["ETag"]}

        sent = self.each(send, enumerate(parts, 1))
        try:
            self._call("complete_multipart_upload", key, UploadId=upload, MultipartUpload={"Parts": sent})
        except MissingKey:
            # A repeated request finds the upload gone when the first one succeeded unheard.
            entry = self.stat(key)
            if entry is None or entry.size != sum(sizes):
                raise Unavailable(f"The upload of {self.locate(key)} was lost. Run again.") from None

    def swap(self, key: str, data: bytes, version: str | None) -> bool:
        condition = {"IfNoneMatch": "*"} if version is None else {"IfMatch": version}
        try:
            self._call("put_object", key, Body=data, **condition)
        except (_ConditionFailed, MissingKey):
            # A repeated request can fail against its own earlier success.
            with suppress(MissingKey):
                return self.read(key) == data
            return False
        return True

    def scratch_folder(self) -> Path:
        return FolderStore(settings.cache_folder()).scratch_folder()

    def adopt(self, key: str, path: Path) -> None:
        with path.open("rb") as file:
            self.write(key, iter(lambda: file.read(CHUNK_BYTES), b""), size=path.stat().st_size)

    def delete(self, key: str) -> None:
        with suppress(MissingKey):
            self._call("delete_object", key)

    def entries(self, folder: str = "", *, recursive: bool = True) -> list[Entry]:
        items = self._list("list_objects_v2", "Contents", folder, **({} if recursive else {"Delimiter": "/"}))
        files = {item["Key"][len(self.prefix) :]: item for item in items if not item["Key"].endswith("/")}
        found = [Entry(key, f["Size"], f["LastModified"].timestamp(), f["ETag"]) for key, f in files.items()]
        return sorted(found, key=lambda entry: entry.key)  # Not every server lists in byte order.

    def folders(self, folder: str) -> list[str]:
        items = self._list("list_objects_v2", "CommonPrefixes", folder, Delimiter="/")
        return sorted(item["Prefix"].split("/")[-2] for item in items)

    def clear_unfinished_writes(self, before: float, *, dry_run: bool, keys: str = ".*") -> int:
        stale = [
            (key, item["UploadId"])
            for item in self._list("list_multipart_uploads", "Uploads", "")
            if re.fullmatch(keys, key := item["Key"][len(self.prefix) :])
            # An upload whose age the server does not give may still be running.
            if "Initiated" in item and item["Initiated"].timestamp() < before
        ]
        for key, upload in [] if dry_run else stale:
            with suppress(MissingKey):
                self._call("abort_multipart_upload", key, UploadId=upload)
        return len(stale)
