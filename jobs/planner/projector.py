"""Decides whether a release gets an mmproj file from the source's own tower."""

from cluster.errors import InputError
from jobs.planner.variants import PlannedVariant
from jobs.recipes.recipe import Recipe
from workers.containers.gguf.mmproj.projector import Projector, lay_out_projector
from workers.model.checkpoint import some
from workers.model.model import Model
from workers.model.specs import Part

_WAY_OUT = "Pass --mmproj with a file from llama.cpp's convert_hf_to_gguf.py --mmproj, or --text-only."


def tower_names(model: Model) -> list[str]:
    return [spec.name for spec in [*model.tensors, *model.checkpoint.others] if spec.part == Part.TOWER]


def plan_projector(
    recipe: Recipe, release: str, model: Model, variants: list[PlannedVariant]
) -> tuple[Projector | None, list[str]]:
    """With warnings. A tower that cannot be written does not keep the language model from its GGUF."""
    if model.header or not (tower_names(model) and any(v.settings.takes_the_tower for v in variants)):
        return None, ["No variant uses `mmproj_type`."] if recipe.mmproj_type and variants else []
    try:
        projector = lay_out_projector(model, release, recipe.mmproj_type or "F16")
    except InputError as reason:
        return None, [tower_is_dropped(str(reason).rstrip("."))]
    warnings = [projector.caveat] if projector.caveat else []
    if left := [name for name in tower_names(model) if name not in projector.held]:
        warnings.append(f"The mmproj file is for pictures alone, and leaves out {some(left)}. {_WAY_OUT}")
    return projector, warnings


def tower_is_dropped(reason: str) -> str:
    return f"The source's tower is dropped, so the GGUF takes text alone: {reason}. {_WAY_OUT}"
