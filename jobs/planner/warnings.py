"""What a plan can go on with, and the user should still know."""

from collections.abc import Callable, Iterator

from jobs.planner.corpus import Corpus, shares_text
from jobs.planner.model import Model
from jobs.planner.variants import PlannedVariant
from jobs.recipes.recipe import Recipe
from workers.architectures import language_config
from workers.architectures.specs import Part

_PARTIAL_KEYS: dict[str, Callable[[PlannedVariant], bool]] = {
    "group_size": lambda variant: variant.scheme is not None and variant.scheme.has_groups,
    "vllm": lambda variant: variant.scheme is not None,
    "mmproj": lambda variant: variant.scheme is None,
    "pure": lambda variant: variant.scheme is None,
}


def _of_text(recipe: Recipe, calibrations: list[Corpus], evaluation: Corpus | None) -> Iterator[str]:
    for corpus in [*calibrations, *([evaluation] if evaluation else [])]:
        wanted = recipe.eval_tokens if corpus is evaluation else recipe.calibration_tokens
        if corpus.tokens + corpus.width <= wanted:
            share = f"{corpus.tokens:,} of the {wanted:,} {corpus.purpose} tokens"
            yield f"There are only {share} wanted in {corpus.file_names}."
    if evaluation and any(shares_text(corpus, evaluation) for corpus in calibrations):
        yield "The evaluation text is also calibration text, so the measured quality is too good."


def _of_model(recipe: Recipe, model: Model, makes_gguf: bool) -> Iterator[str]:
    if model.packed:
        yield "The source is quantized already, so KL is measured from it, and not from the original."
    declared = language_config(model.config).get("mtp_num_hidden_layers")
    has_mtp = any(spec.part == Part.PREDICTION for spec in [*model.tensors, *model.checkpoint.others])
    if declared and not has_mtp and not recipe.drop_tensors:
        yield "config.json declares an MTP layer that has no tensors. The variants declare none."
    if model.known is None:
        yield f"{model.unknown_because} So tensors go by their names alone, and nothing is measured."
        return
    yield from model.tokenizer.warnings
    if makes_gguf and model.known.attention_span < model.known.context_length:
        span = model.known.attention_span
        yield f"llama.cpp ignores the sliding window, so it differs from the source after {span:,} tokens."


def _of_rules(variant: PlannedVariant) -> Iterator[str]:
    used = {tensor.choice.pinned_by for tensor in variant.tensors}
    for rule in variant.settings.rules:
        if rule not in used and rule.type != "F32":
            yield f"In {variant.name}, an earlier rule or protection leaves nothing to {rule}."
        elif spared := [tensor.name for tensor in variant.tensors if tensor.choice.spared_from == rule]:
            yield f"In {variant.name}, {rule} spares {len(spared)} protected tensors, such as {spared[0]}."


def _of_idle_settings(recipe: Recipe, variants: list[PlannedVariant]) -> Iterator[str]:
    if (recipe.calibration or recipe.imatrix) and not any(v.statistics for v in variants):
        yield "No variant uses the calibration data that was given."
    for key, applies_to in _PARTIAL_KEYS.items():
        if getattr(recipe, key) and not any(map(applies_to, variants)):
            yield f"No variant uses `{key}`."
        for own, planned in zip(recipe.variants, variants, strict=True):
            if getattr(own, key, None) and not applies_to(planned):
                yield f"{planned.name} does not use `{key}`."


def plan_warnings(
    recipe: Recipe,
    model: Model,
    variants: list[PlannedVariant],
    calibrations: list[Corpus],
    evaluation: Corpus | None,
) -> list[str]:
    return [
        *_of_text(recipe, calibrations, evaluation),
        *_of_model(recipe, model, any(variant.scheme is None for variant in variants)),
        *(warning for variant in variants for warning in [*variant.warnings, *_of_rules(variant)]),
        *(_of_idle_settings(recipe, variants) if variants else []),
    ]
