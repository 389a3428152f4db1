"""The plan: every tensor's type and method, every file's size, and the text that will be used."""

import posixpath
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from re import Pattern

from cluster.errors import InputError
from cluster.memory import release_free_memory, without_collecting
from jobs.planner.candidate import check_candidate
from jobs.planner.conversion import Conversion, converted_model, plan_conversion
from jobs.planner.corpus import Corpus, plan_corpus, with_grown_calibration
from jobs.planner.llama_cpp import LlamaCpp, with_llama_cpp
from jobs.planner.model import entries_by_name, read_model
from jobs.planner.projector import plan_projector, tower_is_dropped, tower_names
from jobs.planner.repack import Repack, plan_repack
from jobs.planner.request import DataFile, Inputs
from jobs.planner.solvers import VariantPlanner
from jobs.planner.target import plan_target, suits_the_model
from jobs.planner.variants import PlannedVariant
from jobs.planner.vllm_target import plan_vllm_target
from jobs.planner.warnings import REQUANTIZED, plan_warnings
from jobs.policy.gguf import GgufPolicy
from jobs.policy.ladder import Unsuitable
from jobs.policy.methods import EFFORTS, IMATRIX, RTN
from jobs.policy.mixes import MIXES
from jobs.policy.rules import search_all
from jobs.policy.safetensors import widest_group
from jobs.recipes.recipe import Recipe, Variant
from jobs.releases.layout import check_paths
from workers.containers.base import TensorMap
from workers.containers.gguf.container import Gguf
from workers.containers.gguf.mmproj.projector import Projector
from workers.containers.gguf.names import gguf_slots
from workers.model.model import Model
from workers.model.network import Unstreamable
from workers.runtimes.vllm import check_flags
from workers.sources.source import RemoteFile
from workers.stages.convert import Converted
from workers.tensors import FLOAT_TYPES

Calibrate = Callable[[tuple[str, ...], tuple[float, ...], bool], Corpus]  # Files, weights, whether it grows.
_CONVERTED_WITHOUT = "only the language model goes through llama.cpp's script"


@dataclass(frozen=True)
class Plan:
    inputs: Inputs
    model: Model
    variants: list[PlannedVariant]
    calibrations: list[Corpus]
    evaluations: list[Corpus]  # One for each file.
    warnings: list[str]
    repack: Repack | None = None
    conversion: Conversion | None = None
    llama_cpp: LlamaCpp | None = None  # Set if it runs the model, because we cannot.
    projector: Projector | None = None

    @property
    def original(self) -> Model:
        """What the user gave. After a conversion, `model` is the GGUF that was made of it."""
        return self.conversion.original if self.conversion else self.model

    @property
    def awaits_conversion(self) -> bool:
        """Until then, nothing else is planned."""
        return self.conversion is not None and self.model is self.original

    @property
    def dropped_tensors(self) -> dict[str, str]:
        dropped = dict(self.model.checkpoint.dropped)
        if self.conversion:
            dropped |= dict.fromkeys(tower_names(self.original), _CONVERTED_WITHOUT)
        for variant in self.variants:
            held = projector.held if (projector := self.projector_of(variant)) else ()
            dropped |= {name: why for name, why in variant.tensor_map.dropped.items() if name not in held}
        return dropped

    def projector_of(self, variant: PlannedVariant) -> Projector | None:
        return self.projector if variant.settings.takes_the_tower else None

    def has_projector(self, variant: PlannedVariant) -> bool:
        return bool(self.projector_of(variant) or variant.settings.given_projector)


def _settled(recipe: Recipe, model: Model, variant: Variant, llama_cpp: LlamaCpp | None) -> Variant:
    """A default method gives way to what the model allows. One that was asked for does not."""
    settled = recipe.settled(variant)
    is_default = not recipe.method_asked_for(variant)
    if settled.has_groups and not settled.group_size and (variant.if_suitable or variant.is_measured):
        settled = settled.model_copy(update={"group_size": widest_group(model)})
    if settled.is_fine_without_data and not (model.can_run or settled.imatrix):
        return settled.model_copy(update={"method": RTN.name})
    if isinstance(model.runnable, Unstreamable) and settled.uses_data and not settled.imatrix:
        raise Unsuitable(f"{model.runnable} Without data, --method rtn can still make a weight-only variant.")
    has_data = settled.calibration or settled.imatrix
    if settled.scheme and variant.is_measured and not model.can_run:
        raise InputError(f"{settled.label} needs to run the model. {model.runnable} Choose a fixed variant.")
    if is_default and not (model.can_run or has_data) and settled.scheme:
        return settled.model_copy(update={"method": RTN.name})
    if llama_cpp and not settled.imatrix and not settled.scheme and settled.solver.uses_importance:
        if variant.is_measured or not (is_default or settled.solver == IMATRIX):
            way_out = "Choose a fixed mix" if variant.is_measured else "Pass --method imatrix"
            raise InputError(
                f"{settled.label} needs more of the model than llama-imatrix gives. "
                f"{model.runnable} {way_out}."
            )
        return settled.model_copy(update={"method": IMATRIX.name})
    if model.can_run and (plain := settled.solver.folding(False)) != settled.solver and not model.folds:
        raise InputError(
            f"{model.source.id} has no place to fold AWQ's scales, so {settled.label} cannot use "
            f"{settled.method}. Pass --method {plain.name}."
        )
    return settled


def _check_mostly_quantized(planned: PlannedVariant) -> None:
    """Counts the blocks, since a small model is mostly embeddings, and not what a rule keeps on purpose."""
    counted = [t for t in planned.tensors.values() if t.spec.block is not None and t.spec.is_reached]
    kept = [tensor for tensor in counted if not (tensor.solver or tensor.choice.pinned_by)]
    share = sum(map(planned.parameters, kept)) / max(sum(map(planned.parameters, counted)), 1)
    if share > 0.5 and planned.settings.type not in FLOAT_TYPES:
        largest = max(kept, key=planned.parameters)
        why = "; ".join([largest.choice.rule, *largest.choice.fallbacks])
        raise Unsuitable(
            f"{planned.name} would leave {share:.0%} of the blocks' weights unquantized, "
            f"such as {largest.slot.name} ({why}). Choose another variant."
        )


def _check_rules_are_bounded(model: Model, patterns: list[Pattern[str]], tensor_map: TensorMap) -> None:
    """On every name that a policy searches."""
    slots = [*tensor_map.slots.values(), *gguf_slots(model).values()]
    names = {name for slot in slots for name in (slot.name, slot.spec.name, model.source_name(slot.spec))}
    search_all(patterns, names)


def _typed(planner: VariantPlanner) -> PlannedVariant:
    model, variant = planner.model, planner.variant
    if variant.is_measured:
        return plan_vllm_target(planner) if variant.scheme else plan_target(planner)
    if variant.scheme:
        planned = planner.with_types(planner.scheme_policy().choose_all())
    else:
        is_calibrated = variant.solver.uses_importance
        mix = GgufPolicy(
            model, planner.tensor_map, variant.type, variant.rules, bool(variant.pure), is_calibrated
        )
        mix.check_rules()
        planned = planner.with_types(mix.choose_all(), MIXES[variant.type].file_type)
    _check_mostly_quantized(planned)
    return planned


def _statistics(
    inputs: Inputs, model: Model, planned: PlannedVariant, calibrate: Calibrate | None
) -> Corpus | DataFile | None:
    variant, needs_inputs = planned.settings, planned.settings.has_static_scales
    if not (
        needs_inputs or planned.target or any(tensor.uses_importance for tensor in planned.tensors.values())
    ):
        return None
    if variant.imatrix and not needs_inputs:
        return inputs.request.imatrices[variant.imatrix]
    if variant.imatrix:
        raise Unsuitable(
            f"{variant.label} needs calibration text for the scales of activations, not an imatrix."
        )
    if not calibrate:
        way_out = "Pass --imatrix or" if model.header else "Make a weight-only variant by"
        raise Unsuitable(f"{variant.label} needs to run the model. {model.runnable} {way_out} --method rtn.")
    scaled = (tensor for tensor in planned.tensors.values() if tensor.choice.activations == "nvfp4")
    if unreached := next((tensor for tensor in scaled if not tensor.spec.is_reached), None):
        raise InputError(
            f"No forward pass reaches {unreached.slot.name}, so {variant.label} cannot scale its inputs."
        )
    grows = inputs.request.recipe.grow_calibration and planned.method in EFFORTS
    return calibrate(variant.calibration, variant.calibration_weights, grows)


def _attachments(inputs: Inputs, planned: PlannedVariant) -> dict[str, RemoteFile]:
    variant = planned.settings
    paths = [*variant.attach, *filter(None, [variant.given_projector])]
    files = [inputs.request.attachments[path] for path in dict.fromkeys(paths)]
    names = [posixpath.basename(file.name) for file in files]
    everything = [*planned.layout.side_files, *(file.name for file in planned.files), *names]
    check_paths(f"{planned.name}/{name}" for name in everything)
    return dict(zip(names, files, strict=True))


def _check_gates(recipe: Recipe, model: Model, planned: PlannedVariant, is_run: bool) -> None:
    gates, name = planned.gates, planned.name
    unmeasurable = {"evaluation", "kl", "top_token_agreement", "regression"}.intersection(gates.require)
    if unmeasurable and not (recipe.eval_tokens and is_run):
        cause = "eval_tokens is 0." if is_run else model.runnable
        raise InputError(f"{name} requires the check {min(unmeasurable)}, and cannot be measured: {cause}")
    if gates.max_size and planned.size > gates.max_size and not planned.target and "size" not in gates.skip:
        planned.warnings.append(f"{name} will be {planned.size:,} bytes, and its size gate will refuse it.")


def _plan_variants(
    inputs: Inputs, model: Model, llama_cpp: LlamaCpp | None, calibrate: Calibrate | None
) -> list[PlannedVariant]:
    recipe, variants, left_out = inputs.request.recipe, list[PlannedVariant](), dict[str, InputError]()
    map_tensors = cache(lambda container, text_only: container.map_tensors(model, text_only=text_only))
    searched: set[object] = set()  # Variants mostly share their rules.

    def plan(variant: Variant) -> PlannedVariant | None:
        tensor_map = map_tensors(variant.written_as, bool(variant.text_only))
        patterns = [rule.pattern for rule in variant.rules]
        if patterns and (search := (variant.written_as, bool(variant.text_only), *patterns)) not in searched:
            _check_rules_are_bounded(model, patterns, tensor_map)
            searched.add(search)
        planner = VariantPlanner.of(inputs, model, variant, tensor_map)
        if variant.if_suitable and not (variant.scheme or suits_the_model(planner)):
            return None
        planned = _typed(planner)
        _check_gates(recipe, model, planned, calibrate is not None)
        attachments = _attachments(inputs, planned)
        statistics = _statistics(inputs, model, planned, calibrate)
        return replace(planned, statistics=statistics, attachments=attachments)

    for variant in recipe.variants:
        try:
            variants += filter(None, [plan(_settled(recipe, model, variant, llama_cpp))])
        except Unsuitable as refusal:
            if not (variant.if_suitable and variant.scheme):
                raise
            left_out[variant.label] = refusal
    for label, why in left_out.items():
        if not (rung := next((each for each in variants if each.settings.if_suitable), None)):
            raise why
        rung.warnings.append(f"The ladder has no {label}. {why}")
    return variants


def _plan_model(inputs: Inputs, model: Model) -> Plan:
    request, recipe = inputs.request, inputs.request.recipe
    model, llama_cpp = with_llama_cpp(model)
    corpus = partial(llama_cpp.plan_corpus, inputs) if llama_cpp else partial(plan_corpus, inputs, model)

    def calibration(paths: tuple[str, ...], weights: tuple[float, ...], grows: bool) -> Corpus:
        if grows:
            return plan_corpus(with_grown_calibration(inputs, model), model, "calibration", paths, weights)
        return corpus("calibration", paths, weights)

    calibrate = cache(calibration) if model.can_run or llama_cpp else None
    variants = _plan_variants(inputs, model, llama_cpp, calibrate) if request.kind == "quantize" else []
    calibrations = list(dict.fromkeys(v.statistics for v in variants if isinstance(v.statistics, Corpus)))
    evaluations = []
    if request.kind != "quantize" and not gguf_slots(model):
        Gguf().map_tensors(model)  # Says why the model has no names in GGUF, which these jobs go by.
    if request.kind == "imatrix":
        calibrations = [corpus("calibration", recipe.calibration, recipe.calibration_weights)]
    elif recipe.eval_tokens and (calibrate or request.kind == "eval"):
        texts = [[path] for path in recipe.eval_texts] or [[]]
        evaluations = [corpus("evaluation", paths) for paths in texts]
    if request.kind == "eval":
        check_candidate(request, model)
    runs_it = llama_cpp if calibrations or evaluations else None
    warnings = plan_warnings(recipe, model, variants, calibrations, evaluations, runs_it is not None)
    release_free_memory()  # Reading a large vocabulary leaves hundreds of megabytes behind.
    projector, about_tower = plan_projector(recipe, request.name, model, variants)
    warnings = [*request.warnings, *warnings, *about_tower]
    plan = Plan(
        inputs, model, variants, calibrations, evaluations, warnings, llama_cpp=runs_it, projector=projector
    )
    for variant in variants:
        if "picture" in variant.gates.require and not plan.has_projector(variant):
            raise InputError(
                " ".join([f"{variant.name} requires the check picture, and has no projector.", *about_tower])
            )
    check_paths([projector.file.name] if projector else [])
    return plan


@without_collecting()
def plan_converted(plan: Plan, converted: Converted, metadata: bytes) -> Plan:
    """The rest of a plan that awaited its conversion."""
    rest = _plan_model(plan.inputs, converted_model(plan.inputs, converted, metadata))
    warnings = list(dict.fromkeys([*plan.warnings, *rest.warnings]))
    return replace(rest, conversion=plan.conversion, warnings=warnings)


@without_collecting()
def make_plan(inputs: Inputs) -> Plan:
    request, recipe = inputs.request, inputs.request.recipe
    if request.kind == "repack":
        model, repack = plan_repack(inputs)
        return Plan(inputs, model, [], [], [], repack.warnings, repack)
    if recipe.rename:
        raise InputError(
            "`rename` is for `submit repack`. To flatten a multimodal model's names, pass --text-only."
        )
    check_flags(recipe.vllm.serve_flags if recipe.vllm else ())
    # Most endless patterns are so on any name, and need not wait for the model to be built.
    some_names = list(entries_by_name(request.source))[:8]
    search_all(
        [rule.pattern for variant in recipe.variants for rule in recipe.settled(variant).rules], some_names
    )
    model = read_model(inputs)
    try:
        return _plan_model(inputs, model)
    except InputError as refusal:
        conversion = plan_conversion(inputs, model, refusal)
    warnings = [*request.warnings, conversion.warning, *[REQUANTIZED] * bool(model.packed)]
    takes_the_tower = any(recipe.settled(variant).takes_the_tower for variant in recipe.variants)
    if request.kind == "quantize" and takes_the_tower and tower_names(model):
        warnings.append(tower_is_dropped(_CONVERTED_WITHOUT))
    return Plan(inputs, model, [], [], [], warnings, conversion=conversion)
