"""Immutable values, and the versioned JSON documents that the store holds."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from datetime import UTC, datetime
from functools import cache, cached_property
from typing import Any, ClassVar, Self, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, model_serializer
from pydantic_core import to_json

from cluster.errors import InputError, StoreError

T = TypeVar("T")
FOR_A_KEY = "key"  # As the context of a dump: leave out where things lie, and say only what they are.
_PLAIN = {type(None), str, int, float, bool}
_FIELD_SETS: dict[frozenset[str], set[str]] = {}


class Value(BaseModel):
    """Immutable, and refuses fields that it does not know."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    def model_post_init(self, _: Any) -> None:
        # pydantic's set of the fields given is most of a value's memory, so equal sets are shared.
        given = self.__pydantic_fields_set__
        object.__setattr__(self, "__pydantic_fields_set__", _FIELD_SETS.setdefault(frozenset(given), given))


class Shared(Value):
    """A large value that many outputs hold. It is hashed and searched once, not once for each."""

    @cached_property
    def _found(self) -> dict[Any, tuple[Any, ...]]:
        return {}

    @cached_property
    def digest(self) -> str:
        return digest_of([getattr(self, name) for name in type(self).model_fields])

    def instances(self, kinds: Any) -> tuple[Any, ...]:
        if kinds not in self._found:
            inside = [getattr(self, name) for name in _fields_of(type(self))]
            self._found[kinds] = tuple(_find(inside, kinds, {}))
        return self._found[kinds]

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Shared) and self.digest == other.digest

    @model_serializer
    def _as_digest(self) -> str:
        return self.digest


class DamagedDocument(StoreError):
    """A stored document cannot be parsed, or does not match its checksum."""


class NewerDocument(InputError):
    """A later release of quantfleet wrote it."""


def _with_checksum(body: bytes) -> bytes:
    """The checksum is the second line, and covers all that follows it."""
    return b'{\n "checksum": "%s",\n%s' % (sha256_hex(body).encode(), body)


def has_checksum(data: bytes) -> bool:
    return data.startswith(b'{\n "checksum"')


class Document(Value):
    """A stored value. Readers skip fields they do not know, so one with a default may be added freely.

    For any other change, a subclass raises the default of `format_version`.
    """

    way_out: ClassVar[str] = "Submit the job again."  # Of damage.

    format_version: int = 1

    def to_bytes(self) -> bytes:
        return _with_checksum(self.model_dump_json(indent=1).encode().removeprefix(b"{\n") + b"\n")

    @classmethod
    def damage(cls, where: str, cause: str) -> DamagedDocument:
        return DamagedDocument(f"{where} is damaged: {cause}. {cls.way_out}")

    @classmethod
    def from_bytes(cls, data: bytes, where: str) -> Self:
        try:
            stored = json.loads(data)
            version = int(stored["format_version"])
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            raise cls.damage(where, "it is not JSON with a format_version") from None
        newest = cls.model_fields["format_version"].default
        # The first release wrote no checksums.
        is_checked = stored.pop("checksum", None) is not None
        is_changed = is_checked and data != _with_checksum(data.split(b"\n", 2)[-1])
        if version > newest:
            doubt = f" If no newer one wrote it, that number is damaged: set it to {newest}."
            raise NewerDocument(
                f"{where} has format version {version}, but this quantfleet reads up to {newest}. "
                f"Upgrade quantfleet.{doubt if is_changed else ''}"
            )
        if is_changed:
            raise cls.damage(where, "it does not match its checksum")
        try:
            return cls.model_validate(stored, extra="ignore")
        except ValidationError as error:
            raise cls.damage(where, describe_invalid(error)) from None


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


def digest_of(values: Any) -> str:
    """Hash values for a cache key. It is faster than `fingerprint`, and the order in a dict counts."""
    return sha256_hex(to_json(values, context=FOR_A_KEY))


def instances_in(value: object, kinds: type[T] | tuple[type[T], ...]) -> list[T]:
    """The distinct instances that are nested in values, dataclasses, dicts, lists and tuples."""
    return list(_find([value], kinds, {}))


def _is_plain(annotation: Any) -> bool:
    parts = get_args(annotation)
    return all(map(_is_plain, parts)) if parts else annotation is ... or annotation in _PLAIN


@cache
def _fields_of(owner: type) -> tuple[str, ...]:
    """Those that could hold more than text and numbers."""
    if issubclass(owner, BaseModel):
        return tuple(name for name, field in owner.model_fields.items() if not _is_plain(field.annotation))
    return (
        tuple(each.name for each in fields(owner) if not _is_plain(each.type)) if is_dataclass(owner) else ()
    )


@cache
def _is_a(own: type, kinds: Any) -> bool:
    """A large graph has millions of values, and `isinstance` on pydantic's classes is slow."""
    return issubclass(own, kinds)


def _find(values: Iterable[Any], kinds: Any, found: dict[Any, None]) -> dict[Any, None]:
    for value in values:
        own: type = type(value)
        if own in _PLAIN:
            continue
        if own is tuple or own is list or own is dict:
            _find(value.values() if own is dict else value, kinds, found)
        elif _is_a(own, kinds):
            found[value] = None
        elif _is_a(own, Shared):
            found |= dict.fromkeys(value.instances(kinds))
        else:
            _find([getattr(value, name) for name in _fields_of(own)], kinds, found)
    return found


def now() -> datetime:
    return datetime.now(UTC)
