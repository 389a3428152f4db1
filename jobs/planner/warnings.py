"""What a plan can go on with, and the user should still know."""

from collections.abc import Iterator

from jobs.planner.corpus import Corpus, asked_for, shares_text
from jobs.planner.variants import PlannedVariant
from jobs.recipes.recipe import DEFAULT_WINDOW, MEASURED, Recipe
from workers.model.config import language_config
from workers.model.model import Model
from workers.model.specs import Part

REQUANTIZED = "The source is quantized already, so KL is measured from it, and not from the original."
_LEAST_BITS_WITHOUT_DATA = 2.6
_CONTAINERS_KEYS = ("group_size", "kv_cache", "vllm", "mmproj", "pure")


def _of_size(recipe: Recipe, corpus: Corpus) -> Iterator[str]:
    window, wanted = asked_for(recipe, corpus.purpose)
    lowered = f"The {corpus.purpose} windows have {corpus.width:,} tokens and not {window:,}"
    if corpus.width < min(window, wanted):
        yield f"{lowered}, because the model's context is no longer."
    elif corpus.width < window != DEFAULT_WINDOW:  # A quick try on few tokens has asked for no window.
        flag = "--eval-tokens" if corpus.purpose == "evaluation" else "--calibration-tokens"
        yield f"{lowered}, because no more are wanted in all. Pass {flag} {window}."
    if corpus.tokens + corpus.width <= wanted:
        share = f"{corpus.tokens:,} of the {wanted:,} {corpus.purpose} tokens"
        yield f"There are only {share} wanted in {corpus.file_names}."


def _of_text(recipe: Recipe, calibrations: list[Corpus], evaluations: list[Corpus]) -> Iterator[str]:
    for corpus in [*calibrations, *evaluations]:
        yield from corpus.warnings
        yield from _of_size(recipe, corpus)
    for evaluation in evaluations:
        if any(shares_text(corpus, evaluation) for corpus in calibrations):
            which = f" in {evaluation.file_names}" if len(evaluations) > 1 else ""
            yield f"The evaluation text{which} is also calibration text, so the measured quality is too good."


def _of_model(recipe: Recipe, model: Model, runs_in_llama_cpp: bool) -> Iterator[str]:
    yield from model.warnings
    if model.packed:
        yield REQUANTIZED
    declared = language_config(model.config).get("mtp_num_hidden_layers")
    has_mtp = any(spec.part == Part.PREDICTION for spec in [*model.tensors, *model.checkpoint.others])
    if declared and not has_mtp and not recipe.drop_tensors:
        yield "config.json declares an MTP layer that has no tensors. The variants declare none."
    if runs_in_llama_cpp:
        cause = str(model.runnable).partition(" These are: ")[0]
        yield f"{cause} So llama.cpp runs the model, and names alone have said what each tensor is."
    elif not model.can_run:
        yield f"{model.runnable} So nothing is measured, and names alone may have said what each tensor is."


def _of_rules(variant: PlannedVariant) -> Iterator[str]:
    used = {tensor.choice.pinned_by for tensor in variant.tensors.values()}
    for rule in variant.settings.rules:
        if rule not in used and rule.type != "F32":
            yield f"In {variant.name}, an earlier rule or protection leaves nothing to {rule}."
        elif spared := [
            tensor.slot.name for tensor in variant.tensors.values() if tensor.choice.spared_from == rule
        ]:
            yield f"In {variant.name}, {rule} spares {len(spared)} protected tensors, such as {spared[0]}."


def _of_missing_data(variant: PlannedVariant) -> Iterator[str]:
    if variant.matrix_bits < _LEAST_BITS_WITHOUT_DATA and not variant.method.uses_importance:
        yield f"{variant.name} is made without data, which costs much at so few bits. Leave out --method rtn."
    if not variant.folds and any(each.choice.activations == "int8" for each in variant.tensors.values()):
        yield f"In {variant.name}, INT8 activations are not smoothed. That takes an effort, or awq."


def _of_idle_settings(recipe: Recipe, variants: list[PlannedVariant]) -> Iterator[str]:
    if (recipe.calibration or recipe.imatrix) and not any(v.statistics for v in variants):
        yield "No variant uses the calibration data that was given."
    if recipe.container and not any(each.type == MEASURED for each in recipe.variants):
        yield "No variant uses `container`, which is for --target-size and --target-bpw."
    settled = list(map(recipe.settled, recipe.variants))
    for key in _CONTAINERS_KEYS:
        uses = [key in v.written_as.recipe_keys and (key != "group_size" or v.has_groups) for v in settled]
        if getattr(recipe, key) and not any(uses):
            yield f"No variant uses `{key}`."
        for own, is_used in zip(recipe.variants, uses, strict=True):
            if getattr(own, key, None) and not is_used:
                yield f"{own.label} does not use `{key}`."


def plan_warnings(
    recipe: Recipe,
    model: Model,
    variants: list[PlannedVariant],
    calibrations: list[Corpus],
    evaluations: list[Corpus],
    runs_in_llama_cpp: bool,
) -> list[str]:
    return [
        *dict.fromkeys(_of_text(recipe, calibrations, evaluations)),
        *_of_model(recipe, model, runs_in_llama_cpp),
        *dict.fromkeys(each for variant in variants for each in [*variant.warnings, *_of_rules(variant)]),
        *(each for variant in variants for each in _of_missing_data(variant)),
        *(_of_idle_settings(recipe, variants) if variants else []),
    ]
