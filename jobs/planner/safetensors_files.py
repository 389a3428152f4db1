"""Lays a variant out as a folder that vLLM opens: shards, their index, the config and the tokenizer."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cluster.errors import InputError
from jobs.planner.methods import Methods
from jobs.planner.model import Model, side_files
from jobs.planner.request import Inputs
from jobs.planner.text_only import (
    FLAT_PREFIXES,
    PROCESSOR_FILES,
    declares_towers,
    renamed,
    text_only_config,
)
from jobs.planner.variants import PlannedFile, PlannedTensor, PlannedVariant, into_parts
from jobs.policy.rules import Choice
from jobs.policy.safetensors import SafetensorsPolicy
from jobs.recipes.recipe import Variant
from quantfleet_kernels.formats import ALL_FORMATS
from workers.architectures.by_name import vllm_module
from workers.architectures.specs import Part, Role, TensorSpec
from workers.containers.safetensors.header import INDEX, pack_safetensors_header, widest_first
from workers.containers.safetensors.schemes import (
    MODELOPT,
    SCHEMES,
    Field,
    Scheme,
    modelopt_side_file,
)
from workers.data.text import decode_text
from workers.tensors import TensorInfo, stored_bytes
from workers.weights import checkpoint_name

MODELOPT_FILE = "hf_quant_config.json"


@dataclass(frozen=True)
class _Naming:
    specs: dict[str, TensorSpec]  # By the name that each is written under.
    prefix: str
    keeps_towers: bool
    dropped: dict[str, str]
    warnings: list[str]


def json_file(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def _naming(model: Model, variant: Variant) -> _Naming:
    """Names must agree with the class that the config declares."""
    everything = [*model.tensors, *model.checkpoint.others]
    towers = [spec.name for spec in everything if spec.part == Part.TOWER]
    is_declared = declares_towers(model.config)
    keeps_towers = bool(towers) and not variant.text_only and (is_declared or model.known is None)
    is_flat = bool(variant.text_only) or (is_declared and not towers)
    warnings = []
    if not variant.text_only and not keeps_towers and (towers or is_declared):
        lack = "its config declares no tower" if towers else "it has a multimodal config and no tower"
        warnings.append(f"{variant.label} is text-only, because {lack}.")
    if keeps_towers and not model.source.side_files.keys() & set(PROCESSOR_FILES):
        warnings.append(
            f"{variant.label} has a tower and no processor files. Attach them, or pass --text-only."
        )
    prefix = model.known.prefixes[0 if keeps_towers else -1] if model.known else ""
    specs: dict[str, TensorSpec] = {}
    for spec in everything:
        if spec.part == Part.TOWER and not keeps_towers:
            continue
        name = (
            checkpoint_name(spec, prefix)
            if spec.gguf
            else renamed(spec.name, FLAT_PREFIXES if is_flat else {})
        )
        if specs.setdefault(name, spec) is not spec:
            raise InputError(f"{spec.name} and {specs[name].name} would both be {name}. Use --drop-tensors.")
    dropped = {} if keeps_towers else dict.fromkeys(towers, "left out of text-only variants")
    return _Naming(specs, prefix, keeps_towers, dropped, warnings)


def stored_as(tensor: PlannedTensor, scheme: Scheme, dtype: str) -> Mapping[TensorInfo, Field | None]:
    if tensor.solver is None:
        return {(tensor.name, tensor.type, tensor.spec.source_shape): None}
    return scheme.tensors(
        tensor.name.removesuffix(".weight"), tensor.spec.shape, ALL_FORMATS[tensor.type], dtype
    )


def _size(tensor: TensorInfo) -> int:
    return stored_bytes(*tensor[1:])


def shard(name: str, tensors: Sequence[TensorInfo]) -> PlannedFile:
    header = pack_safetensors_header(table := widest_first(tensors))
    return PlannedFile(name, header, tuple(table), len(header) + sum(map(_size, table)))


def index_file(files: Sequence[PlannedFile]) -> dict[str, bytes]:
    if [file.name for file in files] == ["model.safetensors"]:
        return {}
    total = sum(_size(tensor) for file in files for tensor in file.table)
    weight_map = dict(sorted((tensor[0], file.name) for file in files for tensor in file.table))
    return {INDEX: json_file({"metadata": {"total_size": total}, "weight_map": weight_map})}


def carried_files(inputs: Inputs, *, with_processor: bool) -> dict[str, bytes]:
    """transformers cannot read a byte order mark, so text is saved cleanly. A clean file keeps its bytes."""
    rewritten = ("config.json", INDEX, MODELOPT_FILE, *(() if with_processor else PROCESSOR_FILES))
    return {
        name: decode_text(data, name).encode() if name.endswith((".json", ".jinja")) else data
        for name, data in side_files(inputs).items()
        if name not in rewritten
    }


def _ignored(tensors: Sequence[PlannedTensor], scheme: Scheme) -> list[str]:
    """Every module with a matrix that was written unquantized, and a tied head, which was not written."""
    quantized = {tensor.name.removesuffix(".weight") for tensor in tensors if tensor.solver}
    kept = {
        tensor.name.removesuffix(".weight"): tensor.spec
        for tensor in tensors
        if not tensor.solver and tensor.name.endswith(".weight") and len(tensor.spec.source_shape) > 1
    }
    ignore = dict.fromkeys([*kept, *({"lm_head"} - quantized)])
    if scheme.container != MODELOPT:
        return list(ignore)
    # ModelOpt knows a layer's experts as one module, and takes an entry to match any name that holds it.
    ignore = {vllm_module(module) if ".experts." in module else module: None for module in ignore}
    everything = "\n".join(quantized | set(map(vllm_module, quantized)))
    for module in [module for module in ignore if module in everything]:
        if module in kept and kept[module].role != Role.MATRIX:
            del ignore[module]  # vLLM would not quantize it anyway.
        else:
            raise InputError(
                f"ModelOpt cannot leave {module} unquantized, since a quantized module's name holds it. "
                "Quantize it by a rule, or make NVFP4A16."
            )
    return list(ignore)


def _config(model: Model, naming: _Naming) -> dict[str, Any]:
    config = dict(model.config) if naming.keeps_towers else text_only_config(model.config)
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = dict(config["text_config"])
    for settings in (config, config.get("text_config") or {}):
        settings.pop("quantization_config", None)
        if settings.get("mtp_num_hidden_layers") and not any(
            s.part == Part.PREDICTION for s in naming.specs.values()
        ):
            settings["mtp_num_hidden_layers"] = 0
    return config


def _lay_out(
    inputs: Inputs, model: Model, variant: Variant, naming: _Naming, tensors: list[PlannedTensor]
) -> PlannedVariant:
    scheme, config = SCHEMES[variant.type], _config(model, naming)
    groups = (list(stored_as(tensor, scheme, model.dtype)) for tensor in tensors)
    parts = into_parts(groups, _size, inputs.request.recipe.split_size)
    numbers = (
        [f"-{number:05}-of-{len(parts):05}" for number in range(1, len(parts) + 1)] if parts[1:] else [""]
    )
    files = [shard(f"model{number}.safetensors", part) for number, part in zip(numbers, parts, strict=True)]
    beside = carried_files(inputs, with_processor=naming.keeps_towers) | index_file(files)
    if any(tensor.solver for tensor in tensors):
        heads = [t.name.removesuffix(".weight") for t in tensors if t.solver and t.spec.role == Role.HEAD]
        declared = scheme.declaration(variant.group_columns, ["Linear", *heads], _ignored(tensors, scheme))
        config["quantization_config"] = declared
        beside |= (
            {MODELOPT_FILE: json_file(modelopt_side_file(declared))} if scheme.container == MODELOPT else {}
        )
    parameters = sum(math.prod(tensor.spec.shape) for tensor in tensors)
    return PlannedVariant(
        variant,
        tensors,
        files,
        8 * sum(_size(tensor) for part in parts for tensor in part) / parameters,
        side_files={"config.json": json_file(config)} | beside,
        dropped=naming.dropped,
        warnings=naming.warnings,
        prefix=naming.prefix,
    )


def plan_safetensors(inputs: Inputs, methods: Methods) -> PlannedVariant:
    model, variant = methods.model, methods.variant
    if model.header:
        raise InputError(
            f"{variant.label} needs a config and tokenizer files, which a GGUF lacks. Give the folder."
        )
    if model.known and (reason := model.known.vllm_refusal):
        raise InputError(
            f"{variant.label} cannot be made of {model.source.id}: {reason}. Make a GGUF variant."
        )
    naming, rules = _naming(model, variant), variant.rules
    policy = SafetensorsPolicy(model, variant.type, variant.group_columns, rules, naming.specs)
    tensors = [methods.plan(naming.specs[name], name, choice) for name, choice in policy.choose_all().items()]
    return replace(_lay_out(inputs, model, variant, naming, tensors), folds=methods.folds(tensors))


def unquantized_twin(inputs: Inputs, model: Model, variant: Variant) -> PlannedVariant:
    """The source under a variant's names, to be served beside it."""
    naming = _naming(model, variant)
    tensors = [
        PlannedTensor(spec, name, Choice(model.source_type(spec), "the source"), None)
        for name, spec in naming.specs.items()
    ]
    return _lay_out(inputs, model, variant, naming, tensors)
