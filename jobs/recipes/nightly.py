"""A nightly file: a matrix of models, calibration sets and variants. Each model gets one release."""

from typing import Any

from pydantic import Field

from cluster.documents import Value
from cluster.errors import InputError
from jobs.planner.request import default_name
from jobs.recipes.files import anchor_paths, read_yaml, validate
from jobs.recipes.recipe import VARIANT_KEYS, Recipe, Variant
from jobs.recipes.values import Files, Name, normalize_keys
from workers.tensors import FLOAT_TYPES

MAX_MODELS = 256
_SHARED_KEYS = [key for key in Recipe.model_fields if key not in ("model", "name")]


class _Matrix(Value):
    models: list[str | dict[str, Any]] = Field(min_length=1, max_length=MAX_MODELS)
    calibration_sets: dict[Name, Files] = Field(default_factory=dict)


def _for_each_set(recipe: Recipe, variant: Variant, sets: dict[str, tuple[str, ...]]) -> list[dict[str, Any]]:
    fields = variant.model_dump(exclude_defaults=True)
    is_data_free = not recipe.settled(variant).uses_data or variant.type in FLOAT_TYPES
    if not sets or is_data_free or variant.calibration or variant.imatrix:
        return [fields]
    return [fields | {"name": f"{variant.label}-{name}", "calibration": sets[name]} for name in sets]


def _recipes(path: str) -> list[Recipe]:
    shared = normalize_keys(read_yaml(path, "nightly file"), [*_Matrix.model_fields, *_SHARED_KEYS])
    matrix = validate(_Matrix, {key: shared.pop(key) for key in _Matrix.model_fields if key in shared}, path)
    recipes = []
    for number, entry in enumerate(matrix.models, 1):
        own = {"model": entry} if isinstance(entry, str) else normalize_keys(entry, list(Recipe.model_fields))
        where = f"{path}, model {number}"
        has_own_data = "calibration" in own or "imatrix" in own
        replaced = ["calibration", "calibration_weights", "imatrix"] if has_own_data else []
        replaced += ("method", "effort") if "method" in own or "effort" in own else ()
        inherited = {key: value for key, value in shared.items() if key not in replaced}
        recipe = validate(Recipe, inherited | own, where)
        sets = {} if has_own_data else matrix.calibration_sets
        variants = [fields for variant in recipe.variants for fields in _for_each_set(recipe, variant, sets)]
        expanded = dict.fromkeys(VARIANT_KEYS) | {"variants": variants}
        recipe = anchor_paths(validate(Recipe, inherited | own | expanded, where), path)
        recipes.append(recipe.model_copy(update={"name": recipe.name or default_name(recipe.model)}))
    return recipes


def load_nightly(path: str) -> list[Recipe]:
    """Every recipe that is returned has a name."""
    try:
        recipes = _recipes(path)
    except ValueError as error:
        raise InputError(f"{path}: {error}.") from None
    names = [str(recipe.name).lower() for recipe in recipes]
    if repeated := [recipe.name for recipe in recipes if names.count(str(recipe.name).lower()) > 1]:
        raise InputError(f"{path} has two models that would be released as {repeated[0]}. Give one a `name`.")
    return recipes
