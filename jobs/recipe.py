"""A recipe: a source model, its data, and the variants to make of it."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from cluster.documents import Document, Value
from cluster.sizes import parse_size
from jobs.policy.mixes import ALIASES, MIXES
from jobs.policy.rules import did_you_mean, parse_rule

MAX_TOKENS = 2**22
MAX_VARIANTS = 64
MIN_WINDOW = 32
NAME_PATTERN = r"[A-Za-z0-9]([A-Za-z0-9._-]{0,94}[A-Za-z0-9])?"


def _check_name(name: str) -> str:
    if not re.fullmatch(NAME_PATTERN, name) or name.lower().endswith(".json"):
        raise ValueError(
            f"{name!r} cannot be a name. Use up to 96 letters, digits, dots, dashes and underscores, "
            "beginning and ending with a letter or digit, and not ending in .json"
        )
    return name


def _known_variant(name: str) -> str:
    known = ALIASES.get(name.strip().upper(), name.strip().upper())
    if known not in MIXES:
        raise ValueError(
            f"unknown variant {name!r}.{did_you_mean(name, list(MIXES))} The variants are {', '.join(MIXES)}"
        )
    return known


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _size(value: Any) -> Any:
    return parse_size(value) if isinstance(value, str) else value


Name = Annotated[str, AfterValidator(_check_name)]
Method = Annotated[Literal["rtn", "imatrix", "gptq"], BeforeValidator(_lower)]
Location = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00-\x1f]*$")]
Files = Annotated[tuple[Location, ...], BeforeValidator(_as_list), Field(max_length=1024)]
Rule = Annotated[str, AfterValidator(lambda text: str(parse_rule(text)))]
Rules = Annotated[tuple[Rule, ...], BeforeValidator(_as_list), Field(max_length=16384)]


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


class Settings(Value):
    """What a recipe sets for all variants, and a variant may set for itself."""

    method: Method | None = None
    calibration: Files = ()
    imatrix: Location | None = None
    tensor_types: Rules = ()
    tensor_type_file: Location | None = None
    pure: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, fields: Any) -> Any:
        fields = {"type": fields} if isinstance(fields, str) and "type" in cls.model_fields else fields
        return normalize_keys(fields, list(cls.model_fields)) if isinstance(fields, dict) else fields

    @model_validator(mode="after")
    def _data_suits_method(self) -> Self:
        if self.imatrix and self.calibration:
            raise ValueError("give calibration files or an imatrix, not both")
        if self.imatrix and self.method not in (None, "imatrix"):
            raise ValueError(f"an imatrix file cannot serve the method {self.method}. Remove one of them")
        return self


class Variant(Settings):
    type: Annotated[str, AfterValidator(_known_variant)]
    name: Name | None = None

    @property
    def label(self) -> str:
        return self.name or self.type


class Recipe(Settings, Document):
    model: Location
    name: Name | None = None
    variants: Annotated[tuple[Variant, ...], BeforeValidator(_as_list)] = Field(
        default=(Variant(type="Q4_K_M"),), min_length=1, max_length=MAX_VARIANTS
    )
    calibration_tokens: int = Field(default=16384, ge=MIN_WINDOW, le=MAX_TOKENS)
    eval_text: Location | None = None
    eval_tokens: int = Field(default=8192, ge=0, le=MAX_TOKENS)
    window_tokens: int = Field(default=512, ge=MIN_WINDOW, le=32768)
    shard_windows: int = Field(default=4, ge=1, le=4096)
    parse_special: bool = True
    seed: int = Field(default=0, ge=0, lt=2**32)
    split_size: Annotated[int, BeforeValidator(_size)] = Field(default=8 * 10**9, ge=10**5)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.format_version != 1:
            raise ValueError(f"this quantfleet reads format_version 1, not {self.format_version}. Upgrade it")
        if 0 < self.eval_tokens < MIN_WINDOW:
            raise ValueError(f"eval_tokens must be {MIN_WINDOW} or more, or 0 to skip evaluation")
        for variant in self.variants:
            if variant.method == "gptq" and self.imatrix and not variant.calibration:
                raise ValueError(
                    f"{variant.label} uses gptq, which needs calibration text and not an imatrix"
                )
        labels = [variant.label.lower() for variant in self.variants]
        if repeated := [
            variant.label for variant in self.variants if labels.count(variant.label.lower()) > 1
        ]:
            raise ValueError(f"two variants are called {repeated[0]}. Remove one, or give it a `name`")
        return self

    def settled(self, variant: Variant) -> Variant:
        """The variant with the recipe's settings filled in. Its own rules come first."""
        data = variant if variant.calibration or variant.imatrix else self
        method = variant.method or ("imatrix" if data.imatrix else self.method) or "gptq"
        uses_data = method != "rtn"
        return Variant(
            type=variant.type,
            name=variant.label,
            method=method,
            calibration=data.calibration if uses_data else (),
            imatrix=data.imatrix if uses_data else None,
            tensor_types=variant.tensor_types + self.tensor_types,
            pure=bool(self.pure if variant.pure is None else variant.pure),
        )
