"""Immutable values, and the versioned JSON documents that the store holds."""

import hashlib
import json
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from cluster.errors import InputError, StoreError

T = TypeVar("T")


class Value(BaseModel):
    """Immutable, and refuses fields that it does not know."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class DamagedDocument(StoreError):
    """A stored document cannot be parsed."""


class Document(Value):
    """A stored value. Readers skip fields they do not know, so one with a default may be added freely.

    For any other change, a subclass raises the default of `format_version`.
    """

    format_version: int = 1

    def to_bytes(self) -> bytes:
        return self.model_dump_json(indent=1).encode() + b"\n"

    @classmethod
    def from_bytes(cls, data: bytes, where: str) -> Self:
        try:
            fields = json.loads(data)
            version = int(fields["format_version"])
        except (ValueError, KeyError, TypeError, RecursionError):
            raise DamagedDocument(f"{where} is damaged: it is not JSON with a format_version.") from None
        newest = cls.model_fields["format_version"].default
        if version > newest:
            raise InputError(
                f"{where} has format version {version}, but this quantfleet reads up to {newest}. "
                "Upgrade quantfleet."
            )
        try:
            return cls.model_validate(fields, extra="ignore")
        except ValidationError as error:
            raise DamagedDocument(f"{where} is damaged: {describe_invalid(error)}") from None


def describe_invalid(error: ValidationError) -> str:
    """Name each wrong field on one line."""
    problems = []
    for problem in error.errors()[:5]:
        place = ".".join(str(part) for part in problem["loc"])
        message = problem["msg"].removeprefix("Value error, ")
        problems.append(f"{place}: {message}" if place else message)
    return "; ".join(problems)


def sha256_hex(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def fingerprint(value: Any) -> str:
    """Hash plain JSON data, whatever the order of its keys."""
    return sha256_hex(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())


def instances_in(value: object, kind: type[T]) -> Iterator[T]:
    """Find every `kind` nested in values, dicts, lists and tuples."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from instances_in(item, kind)
    elif isinstance(value, BaseModel):
        for name in type(value).model_fields:
            yield from instances_in(getattr(value, name), kind)


def now() -> datetime:
    return datetime.now(UTC)
