"""What a recipe says about gates and runtimes."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from jobs.recipes.values import Line, Listed, Size, Table, lower
from workers.runtimes.canaries import Canary

CheckName = Literal[
    "structure",
    "evaluation",
    "kl",
    "top_token_agreement",
    "size",
    "regression",
    "runtime",
    "token_ids",
    "template",
    "stops",
    "panel",
    "picture",
]
CheckNames = Annotated[tuple[Annotated[CheckName, BeforeValidator(lower)], ...], Listed]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Gates(Table):
    """A limit that is not set takes its default."""

    max_kl: Amount | None = None
    min_top_token_agreement: float | None = Field(default=None, ge=0, le=1)
    max_size: Size | None = None
    max_kl_increase: Amount | None = None
    max_panel_gap: Amount | None = None
    require: CheckNames = ()
    skip: CheckNames = ()

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if both := sorted(set(self.require) & set(self.skip)):
            raise ValueError(f"{both[0]} is both required and skipped")
        return self

    def over(self, shared: "Gates") -> "Gates":
        limits = shared.model_dump(exclude_defaults=True) | self.model_dump(exclude_defaults=True)
        require = [*self.require, *(name for name in shared.require if name not in self.skip)]
        skip = [*self.skip, *(name for name in shared.skip if name not in self.require)]
        return Gates(**limits | {"require": sorted(set(require)), "skip": sorted(set(skip))})


class Vllm(Table):
    plugins: Annotated[tuple[Line, ...], Listed] = ()
    serve_flags: Annotated[tuple[Line, ...], Listed] = ()
    canaries: tuple[Canary, ...] = Field(default=(), max_length=64)
    serve_source: bool = True
