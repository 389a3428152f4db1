"""A recipe: a source model, its data, and the variants to make of it."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, model_validator

from cluster.documents import Document
from jobs.policy.ladder import MEASURED_MIXES, MEASURED_PREFIX, RUNGS, VLLM_RUNGS
from jobs.policy.methods import BEST, IMATRIX, METHODS, RTN, STANDARD, Method
from jobs.policy.mixes import ALIASES, MIXES
from jobs.policy.rules import TypeRule, did_you_mean, parse_rule
from jobs.policy.schemes import DEFAULT_GROUP_SIZE, SCHEMES, Scheme, scheme_for_rule
from jobs.recipes.checks import Gates, Vllm
from jobs.recipes.values import Files, Line, Listed, Name, Pattern, Rules, Size, Table, as_list, lower
from quantfleet_kernels.formats import GROUP_SIZES
from workers.containers.base import Container
from workers.containers.gguf.container import Gguf

MAX_TOKENS = 2**22
MAX_VARIANTS = 64
MAX_EVAL_TEXTS = 16
MIN_WINDOW = 32
MAX_WINDOW = 32768
DEFAULT_WINDOW = 512
DEFAULT_EVAL_TOKENS = 8192
MEASURED = "MEASURED"  # The type of a variant whose mix is chosen to fit a target.
TARGET_KEYS = ("target_size", "target_bpw")
VARIANT_KEYS = (*TARGET_KEYS, "ladder")  # A recipe's keys that add variants.
_ALIASES = ALIASES | {"FP8": "FP8_DYNAMIC"}
_LADDERS = {"gguf": tuple(MEASURED_PREFIX + name for name in reversed(RUNGS)), "vllm": VLLM_RUNGS}


def _as_known(name: str) -> str:
    plain = (name := name.strip().upper()).removeprefix(MEASURED_PREFIX)
    return name.removesuffix(plain) + _ALIASES.get(plain, plain)


def _known_variant(name: str) -> str:
    known, choices = _as_known(name), [*MIXES, *SCHEMES]
    if known not in (*choices, *MEASURED_MIXES, MEASURED):
        near = did_you_mean(name, [*MEASURED_MIXES] if known.startswith(MEASURED_PREFIX) else choices)
        raise ValueError(
            f"unknown variant {name!r}.{near} The variants are {', '.join(choices)}, "
            f"and measured GGUF mixes such as {MEASURED_PREFIX}Q4_K_M"
        )
    return known


def _split(variants: list[Any]) -> list[Any]:
    """A name may be several, with commas between them."""
    parts = (
        re.findall(r"[^,\s][^,]*", each) or [each] if isinstance(each, str) else [each] for each in variants
    )
    return [part for each in parts for part in each]


def _rungs(ladder: Any, beside: list[Any]) -> list[dict[str, Any]]:
    if (names := _LADDERS.get(str(lower(ladder)))) is None:
        raise ValueError(f"unknown ladder {ladder!r}. The ladders are {' and '.join(_LADDERS)}")
    given = {_as_known(each) for each in beside if isinstance(each, str)}
    given |= {
        _as_known(str(each.get("name") or each.get("type"))) for each in beside if isinstance(each, dict)
    }
    return [{"type": name, "if_suitable": True} for name in names if name not in given]


def _upper(value: Any) -> Any:
    return value.upper() if isinstance(value, str) else value


def _known_method(name: str) -> str:
    if name not in METHODS:
        raise ValueError(f"Input should be one of {', '.join(METHODS)}, not {name!r}")
    return name


def _known_group_size(size: int) -> int:
    if size not in GROUP_SIZES:
        raise ValueError(f"vLLM takes groups of {', '.join(map(str, GROUP_SIZES))} columns, not {size}")
    return size


def _is_renaming(text: str) -> str:
    if text.count("=") != 1 or text.startswith("="):
        raise ValueError(f"{text!r} is not a renaming. Write OLD=NEW, such as model.language_model.=model")
    return text


def _one_or_several(paths: Any) -> Any:
    """A list of one is that file, so that it makes the same recipe however it was given."""
    if not isinstance(paths, list | tuple):
        return paths
    if len(paths) > MAX_EVAL_TEXTS:
        raise ValueError(f"{len(paths)} files are more than the limit of {MAX_EVAL_TEXTS}. Join or drop some")
    return tuple(paths) if len(paths) > 1 else next(iter(paths), None)


# Tagged, so that a mistake is reported once and not for each form.
FileOrFiles = Annotated[
    Annotated[Line, Tag("file")] | Annotated[tuple[Line, ...], Tag("files")],
    Discriminator(lambda paths: "files" if isinstance(paths, tuple) else "file"),
]
Window = Annotated[int, Field(ge=MIN_WINDOW, le=MAX_WINDOW)]
MethodName = Annotated[str, BeforeValidator(lower), AfterValidator(_known_method)]
Weight = Annotated[float, Field(gt=0, le=1e9)]
Bits = Annotated[float, Field(gt=0, le=32)]


class Settings(Table):
    """What a recipe sets for all variants, and a variant may set for itself."""

    effort: Annotated[Literal["standard", "best"], BeforeValidator(lower)] | None = None
    method: MethodName | None = None
    calibration: Files = ()
    calibration_weights: Annotated[tuple[Weight, ...], Listed] = ()
    imatrix: Line | None = None
    tensor_types: Rules = ()
    tensor_type_file: Line | None = None
    pure: bool | None = None
    group_size: Annotated[int, AfterValidator(_known_group_size)] | None = None
    container: Annotated[Literal["gguf", "compressed-tensors"], BeforeValidator(lower)] | None = None
    kv_cache: Annotated[Literal["fp8", "auto"], BeforeValidator(lower)] | None = None
    text_only: bool | None = None
    attach: Files = ()
    mmproj: Line | None = None
    gates: Gates | None = None

    @classmethod
    def expand(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if isinstance(weighted := fields.get("calibration"), dict):
            return fields | {"calibration": list(weighted), "calibration_weights": list(weighted.values())}
        return fields

    @property
    def asked_method(self) -> str | None:
        """None leaves the choice to the type and the model, as the standard effort does."""
        return self.method or (BEST.name if self.effort == BEST.name else None)

    @model_validator(mode="after")
    def _data_suits_method(self) -> Self:
        if self.effort and self.method not in (None, self.effort):
            raise ValueError(f"the effort {self.effort} chooses the method. Remove it or {self.method}")
        if self.imatrix and self.calibration:
            raise ValueError("give calibration files or an imatrix, not both")
        if self.imatrix and (method := self.asked_method) and not METHODS[method].takes_an_imatrix:
            raise ValueError(f"an imatrix file cannot serve the method {method}. Remove one of them")
        if len(self.calibration_weights) not in (0, len(self.calibration)):
            raise ValueError("give one calibration weight for each calibration file, or none")
        return self


class Variant(Settings):
    type: Annotated[str, AfterValidator(_known_variant)]
    name: Name | None = None
    target_size: Size | None = None
    target_bpw: Bits | None = None
    if_suitable: bool | None = None  # A rung of a ladder: it is left out if it does not suit the model.

    @classmethod
    def expand(cls, fields: dict[str, Any]) -> dict[str, Any]:
        implied = {"type": MEASURED} if any(key in fields for key in TARGET_KEYS) else {}
        return implied | super().expand(fields)

    @model_validator(mode="after")
    def _has_one_mix(self) -> Self:
        if (self.target_size is not None) + (self.target_bpw is not None) != (self.type == MEASURED):
            raise ValueError("a variant has one of type, target_size and target_bpw")
        if self.container not in (None, self.written_as.name):
            raise ValueError(f"{self.type} is {self.written_as.name}. `container` is for a target size")
        if self.if_suitable and not any(self.type in names for names in _LADDERS.values()):
            raise ValueError("if_suitable is for the variants of a ladder. Remove it")
        return self

    @property
    def sized_like(self) -> str | None:
        return MEASURED_MIXES.get(self.type)

    @property
    def is_measured(self) -> bool:
        return self.type == MEASURED or self.type in MEASURED_MIXES

    @property
    def scheme(self) -> Scheme | None:
        """None for a GGUF. A measured mix starts from the narrowest."""
        is_measured_for_vllm = self.type == MEASURED and self.container == "compressed-tensors"
        return SCHEMES.get("W4A16" if is_measured_for_vllm else self.type)

    @property
    def schemes(self) -> list[Scheme]:
        """Its own, and those that its rules name."""
        if not (own := self.scheme):
            return []
        return [own, *filter(None, (scheme_for_rule(rule.type, own) for rule in self.rules))]

    @property
    def written_as(self) -> Container:
        return self.scheme.container if self.scheme else Gguf()

    @property
    def given_projector(self) -> str | None:
        return self.mmproj if "mmproj" in self.written_as.recipe_keys else None

    @property
    def takes_the_tower(self) -> bool:
        """Whether it is to share an mmproj file that is made of the source."""
        return "mmproj" in self.written_as.recipe_keys and not (self.mmproj or self.text_only)

    @property
    def solver(self) -> Method:
        """Its method, or else its default."""
        if self.asked_method:
            return METHODS[self.asked_method]
        return RTN if self.is_fine_without_data and not self.calibration else STANDARD

    @property
    def is_fine_without_data(self) -> bool:
        return {scheme.method for scheme in self.schemes} == {RTN}

    @property
    def rules(self) -> list[TypeRule]:
        return [parse_rule(rule) for rule in self.tensor_types]

    @property
    def group_columns(self) -> int:
        return self.group_size or DEFAULT_GROUP_SIZE

    @property
    def has_groups(self) -> bool:
        return any(scheme.has_groups for scheme in self.schemes)

    @property
    def scales_cache(self) -> bool:
        return self.kv_cache == "fp8" and self.scheme is not None

    @property
    def has_static_scales(self) -> bool:
        """Those that only running the model can find."""
        return self.scales_cache or any(scheme.activations == "nvfp4" for scheme in self.schemes)

    @property
    def uses_data(self) -> bool:
        return not self.method or self.solver.uses_importance or self.has_static_scales

    @property
    def label(self) -> str:
        if self.name or self.type != MEASURED:
            return self.name or self.type
        if self.target_size is None:
            return f"{self.target_bpw:g}bpw"
        unit, power = ("GB", 9) if self.target_size >= 10**9 else ("MB", 6)
        return f"{self.target_size / 10**power:.{power}f}".rstrip("0").rstrip(".") + unit


class Recipe(Settings, Document):
    model: Line
    name: Name | None = None
    variants: Annotated[tuple[Variant, ...], Listed] = Field(
        default=(Variant(type="Q4_K_M"),), max_length=MAX_VARIANTS
    )
    calibration_tokens: int = Field(default=16384, ge=MIN_WINDOW, le=MAX_TOKENS)
    grow_calibration: bool = False  # True unless calibration_tokens is given.
    text_column: Line | None = None
    eval_text: Annotated[FileOrFiles | None, BeforeValidator(_one_or_several)] = None
    eval_tokens: int = Field(default=DEFAULT_EVAL_TOKENS, ge=0, le=MAX_TOKENS)  # For each text.
    window_tokens: Window = DEFAULT_WINDOW
    eval_window_tokens: Window | None = None
    shard_windows: int = Field(default=4, ge=1, le=4096)
    parse_special: bool = True
    seed: int = Field(default=0, ge=0, lt=2**32)
    split_size: Size = Field(default=8 * 10**9, ge=10**5)
    mmproj_type: Annotated[Literal["F16", "BF16", "F32"], BeforeValidator(_upper)] | None = None
    allow_requantize: bool = False
    drop_tensors: Annotated[tuple[Pattern, ...], Listed] = ()
    rename: Annotated[tuple[Annotated[Line, AfterValidator(_is_renaming)], ...], Listed] = ()  # For repack.
    description: str | None = Field(default=None, max_length=4096)
    license: str | None = Field(default=None, pattern=r"^[\w.+-]{1,64}$")
    vllm: Vllm | None = None
    # Short for variants, into which they are moved.
    target_size: None = Field(default=None, exclude=True)
    target_bpw: None = Field(default=None, exclude=True)
    ladder: None = Field(default=None, exclude=True)

    @classmethod
    def expand(cls, fields: dict[str, Any]) -> dict[str, Any]:
        def listed(value: Any) -> list[Any]:
            return list(value) if isinstance(value := as_list(value), list | tuple) else [value]

        variants = _split(listed(fields.get("variants", [])))
        variants += [{key: size} for key in TARGET_KEYS for size in listed(fields.pop(key, []))]
        variants += _rungs(fields.pop("ladder"), variants) if "ladder" in fields else []
        if variants:
            fields["variants"] = variants
        fields.setdefault("grow_calibration", "calibration_tokens" not in fields)
        window = str(fields.get("eval_window_tokens"))  # YAML's numbers are still text here.
        if window.isdecimal() and len(window) < 7 and int(window) > DEFAULT_EVAL_TOKENS:
            fields.setdefault("eval_tokens", window)
        return super().expand(fields)

    @property
    def eval_texts(self) -> tuple[str, ...]:
        return (self.eval_text,) if isinstance(self.eval_text, str) else self.eval_text or ()

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.format_version != 1:
            raise ValueError(f"this quantfleet reads format_version 1, not {self.format_version}. Upgrade it")
        if not self.variants:
            raise ValueError("variants is empty. Name at least 1")
        if 0 < self.eval_tokens < MIN_WINDOW:
            raise ValueError(f"eval_tokens must be {MIN_WINDOW} or more, or 0 to skip evaluation")
        if 0 < self.eval_tokens < (window := self.eval_window_tokens or 0):
            raise ValueError(
                f"eval_tokens is {self.eval_tokens}, less than one window of {window}. "
                "Raise it, or lower eval_window_tokens"
            )
        for variant in self.variants:
            method = variant.asked_method
            if method and variant.solver.uses_hessians and self.imatrix and not variant.calibration:
                raise ValueError(
                    f"{variant.label} uses {method}, which needs calibration text and not an imatrix"
                )
        labels = [variant.label.lower() for variant in self.variants]
        if repeated := [each.label for each in self.variants if labels.count(each.label.lower()) > 1]:
            raise ValueError(f"two variants are called {repeated[0]}. Remove one, or give it a `name`")
        return self

    def method_asked_for(self, variant: Variant) -> str | None:
        return (variant if variant.method or variant.effort else self).asked_method

    def settled(self, variant: Variant) -> Variant:
        """The variant with the recipe's settings filled in. Its own rules come first."""
        data = variant if variant.calibration or variant.imatrix else self
        asked = self.method_asked_for(variant)
        if data.imatrix and not (asked and METHODS[asked].takes_an_imatrix):
            asked = IMATRIX.name
        inherited = ["pure", "group_size", "kv_cache", "text_only", "mmproj"]
        inherited += ["container"] if variant.type == MEASURED else []
        filled = variant.model_copy(
            update={
                **{key: getattr(self, key) for key in inherited if getattr(variant, key) is None},
                **{key: getattr(data, key) for key in ("calibration", "calibration_weights", "imatrix")},
                "name": variant.label,
                "tensor_types": variant.tensor_types + self.tensor_types,
                "attach": variant.attach + self.attach,
                "gates": (variant.gates or Gates()).over(self.gates or Gates()),
            }
        )
        method = variant.method or asked or filled.solver.name
        filled = filled.model_copy(update={"effort": None, "method": method})
        unused = {"calibration": (), "calibration_weights": (), "imatrix": None}
        return filled if filled.uses_data else filled.model_copy(update=unused)
