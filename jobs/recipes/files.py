"""Reads recipes from YAML, and lays flags over them."""

import os
import posixpath
from collections.abc import Callable
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from cluster.documents import describe_invalid
from cluster.errors import InputError
from cluster.store import is_s3
from jobs.policy.methods import BEST, IMATRIX, METHODS
from jobs.recipes.recipe import VARIANT_KEYS, Recipe
from jobs.recipes.values import normalize_keys
from workers.data.text import decode_text, read_file

MAX_RECIPE_BYTES = 2**20
MAX_DEPTH = 16
MAX_VALUES = 100_000  # Aliases can make a small file stand for a huge one.
_PATH_KEYS = ("calibration", "eval_text", "imatrix", "tensor_type_file", "attach", "mmproj")
M = TypeVar("M", bound=BaseModel)


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value) if isinstance(key, yaml.ScalarNode) else None)
        return super().construct_mapping(node, deep)


# Names such as 2026-01-05 and 1.10 must stay as typed. The fields that hold numbers convert their own.
for _tag in ("float", "int", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def _check_extent(document: Any, where: str) -> None:
    level, count = [document], 0
    for _ in range(MAX_DEPTH):
        containers = [value for value in level if isinstance(value, dict | list)]
        nested = [each.values() if isinstance(each, dict) else each for each in containers]
        count += sum(len(values) for values in nested)
        if count > MAX_VALUES:
            raise InputError(f"{where} holds more than the limit of {MAX_VALUES:,} values.")
        level = [value for values in nested for value in values]
    if level:
        raise InputError(f"{where} is nested deeper than the limit of {MAX_DEPTH} levels.")


def read_yaml(path: str, what: str) -> dict[str, Any]:
    text = decode_text(read_file(path, what, MAX_RECIPE_BYTES), path)
    try:
        document = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}," if error.problem_mark else ""
        raise InputError(f"{path}{line} is not valid YAML: {error.problem}.") from None
    except RecursionError:
        raise InputError(f"{path} is nested deeper than the limit of {MAX_DEPTH} levels.") from None
    except Exception as error:  # PyYAML lets plain errors through for a value that does not suit its tag.
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}.") from None
    if not isinstance(document, dict):
        raise InputError(f"{path} must hold `key: value` lines, such as `model: OWNER/NAME`.")
    _check_extent(document, path)
    return document


def validate(kind: type[M], fields: Any, where: str) -> M:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise InputError(f"{where}: {describe_invalid(error)}.") from None


def map_paths(recipe: Recipe, change: Callable[[str], str]) -> Recipe:
    """Change every path to a data file, in the recipe and in its variants."""

    def changed(settings: M) -> M:
        paths = {key: value for key in _PATH_KEYS if (value := getattr(settings, key, None))}
        update = {key: change(v) if isinstance(v, str) else tuple(map(change, v)) for key, v in paths.items()}
        return settings.model_copy(update=update)

    return changed(recipe).model_copy(update={"variants": tuple(map(changed, recipe.variants))})


def anchor_paths(recipe: Recipe, recipe_path: str) -> Recipe:
    """Paths in a recipe file are relative to that file, so that it works from any folder."""
    folder = posixpath.dirname(recipe_path)

    def anchored(path: str) -> str:
        if "://" in path or path.startswith(("/", "~")):
            return path
        if is_s3(folder):
            return "s3://" + posixpath.normpath(posixpath.join(folder[len("s3://") :], path))
        return os.path.abspath(os.path.join(os.path.expanduser(folder), path))

    is_path = recipe.model.startswith(".") or os.path.exists(anchored(recipe.model))
    return map_paths(recipe, anchored).model_copy(update={"model": anchored(recipe.model)} if is_path else {})


def load_recipe(path: str | os.PathLike[str] | None = None, **overrides: Any) -> Recipe:
    """Read a YAML recipe, if given. Overrides are recipe keys, and those that are None are ignored."""
    overrides = {key: value for key, value in overrides.items() if value is not None}
    fields: dict[str, Any] = {}
    if path is not None:
        path = os.fspath(path)
        try:
            fields = normalize_keys(read_yaml(path, "recipe"), list(Recipe.model_fields))
        except ValueError as error:
            raise InputError(f"{path}: {error}.") from None
        targets = {key: fields.pop(key) for key in VARIANT_KEYS if key in fields}
        recipe = anchor_paths(validate(Recipe, {"model": "-", **fields}, path), path)
        fields = recipe.model_dump(include={*fields, "calibration_weights"})
        fields |= {} if overrides.keys() & {"variants", *VARIANT_KEYS} else targets
    # A flag replaces the recipe's way to calibrate, instead of clashing with it.
    if "imatrix" in overrides or "calibration" in overrides:
        fields["calibration_weights"] = None
    if "imatrix" in overrides:
        fields["calibration"] = None
    if overrides.keys() & {"imatrix", "method", "effort"}:
        fields |= {"method": None, "effort": None}
    is_best = overrides.get("effort", "").lower() == BEST.name  # The standard effort takes any data.
    method = BEST if is_best else METHODS.get(overrides.get("method", "").lower(), IMATRIX)
    if "calibration" in overrides or not method.takes_an_imatrix:
        fields["imatrix"] = None
    if "model" not in fields | overrides:
        raise InputError("No model was given. Pass --model, or a --recipe that has a `model`.")
    return validate(Recipe, fields | overrides, "Invalid settings")
