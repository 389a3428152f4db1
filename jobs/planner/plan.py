"""The plan: every tensor's type and method, every file's size, and the text that will be used."""

import posixpath
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

from cluster.errors import InputError
from jobs.planner.candidate import check_candidate
from jobs.planner.corpus import Corpus, plan_corpus
from jobs.planner.gguf_files import check_convertible, lay_out_gguf
from jobs.planner.methods import Methods
from jobs.planner.model import Model, read_model
from jobs.planner.repack import Repack, plan_repack
from jobs.planner.request import DataFile, Inputs
from jobs.planner.safetensors_files import plan_safetensors
from jobs.planner.target import plan_target
from jobs.planner.variants import PlannedVariant
from jobs.planner.warnings import plan_warnings
from jobs.policy.assign import Policy
from jobs.policy.mixes import MIXES
from jobs.recipes.recipe import MEASURED, Recipe, Variant
from jobs.releases.layout import check_paths
from workers.containers.safetensors.schemes import SCHEMES
from workers.runtimes.vllm import check_flags
from workers.sources.source import RemoteFile

Calibrate = Callable[[tuple[str, ...], tuple[float, ...]], Corpus]


@dataclass(frozen=True)
class Plan:
    inputs: Inputs
    model: Model
    variants: list[PlannedVariant]
    calibrations: list[Corpus]
    evaluation: Corpus | None
    warnings: list[str]
    repack: Repack | None = None

    @property
    def dropped_tensors(self) -> dict[str, str]:
        by_variants = {name: why for variant in self.variants for name, why in variant.dropped.items()}
        return self.model.checkpoint.dropped | by_variants


def _settled(recipe: Recipe, model: Model, variant: Variant) -> Variant:
    """Safetensors of a model that we cannot run are made without data, unless data was asked for."""
    settled = recipe.settled(variant)
    asked = variant.method or recipe.method or settled.calibration or settled.imatrix
    if model.known is None and variant.type in SCHEMES and not asked:
        return settled.model_copy(update={"method": "rtn"})
    return settled


def _lay_out(inputs: Inputs, model: Model, variant: Variant) -> PlannedVariant:
    methods = Methods.of(inputs, model, variant)
    if variant.type in SCHEMES:
        return plan_safetensors(inputs, methods)
    check_convertible(model)
    if variant.type == MEASURED:
        return plan_target(inputs.request, methods)
    rules = variant.rules
    policy = Policy(model, variant.type, rules, bool(variant.pure), variant.method != "rtn")
    policy.check_rules()
    choices = {name: policy.choose(stack[0]) for name, stack in model.stacks.items()}
    return lay_out_gguf(inputs.request, methods, choices, MIXES[variant.type].file_type)


def _statistics(
    inputs: Inputs, model: Model, planned: PlannedVariant, calibrate: Calibrate
) -> Corpus | DataFile | None:
    variant, needs_inputs = planned.settings, planned.settings.scales_inputs
    if not (needs_inputs or planned.target or any(tensor.imatrix_entry for tensor in planned.tensors)):
        return None
    if variant.imatrix and not needs_inputs:
        return inputs.request.imatrices[variant.imatrix]
    if variant.imatrix:
        raise InputError(f"{variant.label} needs calibration text for its activation scales, not an imatrix.")
    if model.known is None:
        way_out = (
            "Pass --imatrix or --method rtn."
            if model.header
            else "Make a weight-only variant by --method rtn."
        )
        raise InputError(f"{variant.label} needs to run the model. {model.unknown_because} {way_out}")
    if needs_inputs and (
        unreached := next((t for t in planned.tensors if t.solver and not t.spec.is_reached), None)
    ):
        raise InputError(
            f"No forward pass reaches {unreached.name}, so {variant.label} cannot scale its inputs."
        )
    return calibrate(variant.calibration, variant.calibration_weights)


def _attachments(inputs: Inputs, planned: PlannedVariant) -> dict[str, RemoteFile]:
    variant = planned.settings
    paths = [*variant.attach, *([variant.mmproj] if variant.mmproj and not planned.scheme else [])]
    files = [inputs.request.attachments[path] for path in dict.fromkeys(paths)]
    names = [posixpath.basename(file.name) for file in files]
    check_paths(
        f"{planned.name}/{name}" for name in [*planned.side_files, *(f.name for f in planned.files), *names]
    )
    return dict(zip(names, files, strict=True))


def _check_gates(recipe: Recipe, model: Model, planned: PlannedVariant) -> None:
    gates, name = planned.gates, planned.name
    unmeasurable = {"evaluation", "kl", "top_token_agreement", "regression"}.intersection(gates.require)
    if unmeasurable and not (recipe.eval_tokens and model.known):
        cause = model.unknown_because or "eval_tokens is 0."
        raise InputError(f"{name} requires the check {min(unmeasurable)}, and cannot be measured: {cause}")
    if gates.max_size and planned.size > gates.max_size and not planned.target and "size" not in gates.skip:
        planned.warnings.append(f"{name} will be {planned.size:,} bytes, and its size gate will refuse it.")


def _plan_variants(inputs: Inputs, model: Model) -> list[PlannedVariant]:
    recipe, variants = inputs.request.recipe, []
    calibrate = cache(partial(plan_corpus, inputs, model, "calibration"))
    for variant in (_settled(recipe, model, variant) for variant in recipe.variants):
        planned = _lay_out(inputs, model, variant)
        _check_gates(recipe, model, planned)
        attachments = _attachments(inputs, planned)
        statistics = _statistics(inputs, model, planned, calibrate)
        variants.append(replace(planned, statistics=statistics, attachments=attachments))
    return variants


def make_plan(inputs: Inputs) -> Plan:
    request, recipe = inputs.request, inputs.request.recipe
    if request.kind == "repack":
        model, repack = plan_repack(inputs)
        return Plan(inputs, model, [], [], None, repack.warnings, repack)
    if recipe.rename:
        raise InputError(
            "`rename` is for `submit repack`. To flatten a multimodal model's names, pass --text-only."
        )
    check_flags(recipe.vllm.serve_flags if recipe.vllm else ())
    model = read_model(inputs)
    variants = _plan_variants(inputs, model) if request.kind == "quantize" else []
    calibrations = list(dict.fromkeys(v.statistics for v in variants if isinstance(v.statistics, Corpus)))
    evaluation = None
    if request.kind == "imatrix":
        calibrations = [
            plan_corpus(inputs, model, "calibration", recipe.calibration, recipe.calibration_weights)
        ]
    elif recipe.eval_tokens and (model.known or request.kind == "eval"):
        evaluation = plan_corpus(inputs, model, "evaluation", [recipe.eval_text] if recipe.eval_text else [])
    if request.kind == "eval":
        check_candidate(request, model)
    warnings = plan_warnings(recipe, model, variants, calibrations, evaluation)
    return Plan(inputs, model, variants, calibrations, evaluation, warnings)
