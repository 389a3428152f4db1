"""The kinds of value that recipes hold, read as people write them."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from cluster.documents import Value
from cluster.sizes import parse_size
from jobs.policy.rules import did_you_mean, parse_pattern, parse_rule

NAME_PATTERN = r"[A-Za-z0-9]([A-Za-z0-9._-]{0,94}[A-Za-z0-9])?"


def _check_name(name: str) -> str:
    if not re.fullmatch(NAME_PATTERN, name) or name.lower().endswith(".json"):
        raise ValueError(
            f"{name!r} cannot be a name. Use up to 96 letters, digits, dots, dashes and underscores, "
            "beginning and ending with a letter or digit, and not ending in .json"
        )
    return name


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float) else value


def lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _size(value: Any) -> Any:
    return parse_size(value) if isinstance(value, str) else value


Listed = BeforeValidator(as_list)
Name = Annotated[str, AfterValidator(_check_name)]
Size = Annotated[int, BeforeValidator(_size), Field(gt=0, lt=2**60)]
Line = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00-\x1f]*$")]
Files = Annotated[tuple[Line, ...], Listed, Field(max_length=1024)]
Rule = Annotated[str, AfterValidator(lambda text: str(parse_rule(text)))]
Rules = Annotated[tuple[Rule, ...], Listed, Field(max_length=16384)]
Pattern = Annotated[str, AfterValidator(lambda text: parse_pattern(text).pattern)]


def normalize_keys(fields: dict[Any, Any], known: list[str]) -> dict[str, Any]:
    """Keys ignore letter case, and `-` is `_`, so a flag's name works as a key. An empty value is unset."""
    normalized = {}
    for key, value in fields.items():
        name = str(key).strip().lower().replace("-", "_")
        if name not in known:
            raise ValueError(
                f"unknown key {key!r}.{did_you_mean(name, known)} The keys are {', '.join(known)}"
            )
        if name in normalized:
            raise ValueError(f"the key {name} is given twice")
        normalized[name] = value
    return {name: value for name, value in normalized.items() if value is not None}


class Table(Value):
    """A table of keys in a recipe."""

    @classmethod
    def expand(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Spell out short forms."""
        return fields

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, fields: Any) -> Any:
        fields = {"type": fields} if isinstance(fields, str) and "type" in cls.model_fields else fields
        if not isinstance(fields, dict):
            return fields
        return cls.expand(normalize_keys(fields, list(cls.model_fields)))
