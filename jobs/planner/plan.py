"""The plan: every tensor's type and method, every file's size, and the text that will be used."""

from dataclasses import dataclass
from functools import cache

from cluster.errors import InputError
from jobs.planner.candidate import check_candidate
from jobs.planner.corpus import Corpus, plan_corpus, shares_text
from jobs.planner.gguf_files import PlannedFile, model_metadata, plan_files
from jobs.planner.model import Model, read_model
from jobs.planner.request import DataFile, Inputs
from jobs.policy.assign import Choice, Policy
from jobs.policy.mixes import MIXES
from jobs.policy.rules import parse_rule
from jobs.recipe import Variant
from quantfleet_kernels.formats import FORMATS
from workers.architectures.base import Role, TensorSpec
from workers.containers.gguf_header import TensorInfo
from workers.containers.imatrix import Imatrix, parse_imatrix
from workers.tensors import stored_bytes


@dataclass(frozen=True)
class PlannedTensor:
    spec: TensorSpec
    type: str
    rule: str
    fallbacks: tuple[str, ...]
    is_scaled: bool
    method: str | None  # None for a float type.
    imatrix_entry: str | None

    @property
    def size(self) -> int:
        return stored_bytes(self.type, self.spec.shape)

    @property
    def scale_names(self) -> list[str]:
        stem = self.spec.gguf.removesuffix(".weight")
        return [f"{stem}.scale", f"{stem}.input_scale"] if self.is_scaled else []


@dataclass(frozen=True)
class PlannedVariant:
    name: str
    type: str
    method: str
    statistics: Corpus | DataFile | None  # Text, or an imatrix.
    tensors: list[PlannedTensor]
    files: list[PlannedFile]
    bits_per_weight: float

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


@dataclass(frozen=True)
class Plan:
    inputs: Inputs
    model: Model
    variants: list[PlannedVariant]
    calibrations: list[Corpus]
    evaluation: Corpus | None
    warnings: list[str]


def _entry_for(spec: TensorSpec, is_head: bool, imatrix: Imatrix, path: str) -> str | None:
    names = [spec.gguf, "output.weight"] if is_head else [spec.gguf]
    entry = next((name for name in names if name in imatrix.sums), None)
    if entry and imatrix.sums[entry].size != spec.shape[-1]:
        raise InputError(
            f"{path} has {imatrix.sums[entry].size} values for {entry}, which has {spec.shape[-1]} columns. "
            "It was made for another model."
        )
    return entry


def _plan_tensor(
    spec: TensorSpec, choice: Choice, variant: Variant, is_head: bool, given: Imatrix | None
) -> PlannedTensor:
    fmt, fallbacks = FORMATS[choice.type], choice.fallbacks
    method, entry = None if fmt.is_float else "rtn", None
    # Embeddings are looked up, not multiplied, so they have no inputs to measure.
    if variant.method != "rtn" and fmt.uses_importance and (spec.role == Role.MATRIX or is_head):
        entry = _entry_for(spec, is_head, given, str(variant.imatrix)) if given else spec.gguf
        if entry:
            method = variant.method if fmt.takes_feedback else "imatrix"
        else:
            fallbacks += ("not in the imatrix, so made without data",)
    return PlannedTensor(spec, choice.type, choice.rule, fallbacks, choice.is_scaled, method, entry)


def _plan_tensors(inputs: Inputs, model: Model, variant: Variant) -> list[PlannedTensor]:
    rules = [parse_rule(rule) for rule in variant.tensor_types]
    policy = Policy(model.architecture, variant.type, rules, bool(variant.pure), variant.method != "rtn")
    policy.check_rules()
    given = None
    if path := variant.imatrix:
        given = parse_imatrix(inputs.contents[inputs.request.imatrices[path].content], path)
        if not any(spec.gguf in given.sums for spec in model.tensors):
            raise InputError(f"{path} names no tensor of {model.source.id}. It was made for another model.")
    head = model.architecture.head.name
    return [
        _plan_tensor(spec, policy.choose(spec), variant, spec.name == head, given) for spec in model.tensors
    ]


def _plan_variant(
    inputs: Inputs,
    model: Model,
    variant: Variant,
    tensors: list[PlannedTensor],
    data: Corpus | DataFile | None,
) -> PlannedVariant:
    request = inputs.request
    table: list[TensorInfo] = [
        (name, "F32", (len(values),)) for name, values in model.architecture.computed_tensors().items()
    ]
    for tensor in tensors:
        table.append((tensor.spec.gguf, tensor.type, tensor.spec.shape))
        table += [(name, "F32", (1,)) for name in tensor.scale_names]
    metadata = model_metadata(model, request.name, MIXES[variant.type].file_type)
    files = plan_files(f"{request.name}-{variant.label}", metadata, table, request.recipe.split_size)
    bits = 8 * sum(stored_bytes(*info[1:]) for info in table) / model.parameters
    method = next((name for name in ("gptq", "imatrix") if any(t.method == name for t in tensors)), "rtn")
    return PlannedVariant(variant.label, variant.type, method, data, tensors, files, bits)


def _corpus_warnings(inputs: Inputs, calibrations: list[Corpus], evaluation: Corpus | None) -> list[str]:
    recipe, warnings = inputs.request.recipe, []
    for corpus in [*calibrations, *([evaluation] if evaluation else [])]:
        wanted = recipe.eval_tokens if corpus is evaluation else recipe.calibration_tokens
        if corpus.tokens + corpus.width <= wanted:
            names = corpus.file_names
            warnings.append(
                f"{names} gives only {corpus.tokens:,} of the {wanted:,} {corpus.purpose} tokens wanted."
            )
    if evaluation and any(shares_text(inputs, corpus, evaluation) for corpus in calibrations):
        warnings.append("The evaluation text is also calibration text, so the measured quality is too good.")
    return warnings


def _plan_variants(inputs: Inputs, model: Model) -> list[PlannedVariant]:
    recipe = inputs.request.recipe
    calibration = cache(lambda paths: plan_corpus(inputs, model, "calibration", paths))
    variants = []
    for variant in map(recipe.settled, recipe.variants):
        tensors = _plan_tensors(inputs, model, variant)
        data: Corpus | DataFile | None = None
        if any(tensor.imatrix_entry for tensor in tensors):
            if variant.imatrix:
                data = inputs.request.imatrices[variant.imatrix]
            else:
                data = calibration(variant.calibration)
        variants.append(_plan_variant(inputs, model, variant, tensors, data))
    return variants


def make_plan(inputs: Inputs) -> Plan:
    request, recipe, model = inputs.request, inputs.request.recipe, read_model(inputs)
    variants = _plan_variants(inputs, model) if request.kind == "quantize" else []
    calibrations = list(dict.fromkeys(v.statistics for v in variants if isinstance(v.statistics, Corpus)))
    evaluation = None
    if request.kind == "imatrix":
        calibrations = [plan_corpus(inputs, model, "calibration", recipe.calibration)]
    elif recipe.eval_tokens:
        evaluation = plan_corpus(inputs, model, "evaluation", [recipe.eval_text] if recipe.eval_text else [])
    if request.kind == "eval":
        check_candidate(request, model)
    warnings = _corpus_warnings(inputs, calibrations, evaluation)
    warnings += model.tokenizer.warnings
    for variant, planned in zip(map(recipe.settled, recipe.variants), variants, strict=False):
        used = {tensor.rule for tensor in planned.tensors}
        idle = [
            rule for rule in variant.tensor_types if f"rule {rule}" not in used and not rule.endswith("=F32")
        ]
        warnings += [
            f"In {planned.name}, an earlier rule or protection leaves nothing to {rule}." for rule in idle
        ]
    if variants and (recipe.calibration or recipe.imatrix) and not any(v.statistics for v in variants):
        warnings.append("No variant uses the calibration data that was given.")
    return Plan(inputs, model, variants, calibrations, evaluation, warnings)
