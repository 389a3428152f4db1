"""Immutable values, and the versioned JSON documents that the store holds."""

import hashlib
import json
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, SerializerFunctionWrapHandler, ValidationError, model_serializer

from cluster.errors import InputError, StoreError

T = TypeVar("T")


class Value(BaseModel):
    """Immutable, and refuses fields that it does not know."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class Shared(Value):
    """A large value that many outputs hold. It is hashed and searched once, not once for each."""

    @cached_property
    def _found(self) -> dict[type, list[Any]]:
        return {}

    @cached_property
    def _digest(self) -> list[str]:
        return []

    def instances(self, kind: type[T]) -> list[T]:
        if kind not in self._found:
            self._found[kind] = list(_instances_in_fields(self, kind))
        return self._found[kind]

    @model_serializer(mode="wrap")
    def _as_digest(self, dump: SerializerFunctionWrapHandler) -> str:
        if not self._digest:
            self._digest.append(fingerprint(dump(self)))
        return self._digest[0]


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
    if value is None or isinstance(value, str | int | float):  # Checks against pydantic classes are slow.
        return
    if isinstance(value, kind):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from instances_in(item, kind)
    elif isinstance(value, Shared):
        yield from value.instances(kind)
    elif isinstance(value, BaseModel):
        yield from _instances_in_fields(value, kind)


def _instances_in_fields(value: BaseModel, kind: type[T]) -> Iterator[T]:
    for name in type(value).model_fields:
        yield from instances_in(getattr(value, name), kind)


def now() -> datetime:
    return datetime.now(UTC)
