"""Reads a source's config, headers and tokenizer into a Model. No weights are read."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cluster.errors import InputError
from cluster.memory import release_free_memory
from jobs.planner.adapter import with_adapter, with_checked_merges
from jobs.planner.request import Inputs
from jobs.policy.rules import matches_nothing, parse_pattern, search_all
from workers.containers.gguf.header import parse_gguf
from workers.data.text import parse_json_object
from workers.model.by_name import spec_from_gguf_name, specs_from_names
from workers.model.checkpoint import NOT_IN_CONFIG, Checkpoint, some
from workers.model.config import check_declared_sizes, check_experts_in_all, language_config, with_settings
from workers.model.model import Model
from workers.model.network import Unsupported
from workers.model.specs import Role
from workers.model.stacks import cuts_by_shape, gguf_cuts, with_cuts
from workers.sources.quantized import unpack_gguf, unpack_safetensors
from workers.sources.source import Source
from workers.tensors import FLOAT_TYPES, TensorEntry, can_decode
from workers.tokenizer import read_tokenizer

_WRITES_TEXT = ("CausalLM", "LMHeadModel", "ConditionalGeneration")


def entries_by_name(source: Source) -> dict[str, TensorEntry]:
    """Without an adapter's."""
    entries: dict[str, TensorEntry] = {}
    for entry in (
        entry for file in source.weights[: -1 if source.adapter else None] for entry in file.tensors
    ):
        if entries.setdefault(entry.name, entry) is not entry:
            raise InputError(f"{source.id} holds {entry.name} twice. Remove the stale weights file.")
    return entries


def dropped_on_request(names: Mapping[str, object], patterns: tuple[str, ...]) -> dict[str, str]:
    dropped: dict[str, str] = {}
    for pattern, matched in zip(patterns, search_all(list(map(parse_pattern, patterns)), names), strict=True):
        if not matched:
            raise matches_nothing(
                f"--drop-tensors {pattern}", pattern, names, "It searches the source's names."
            )
        dropped |= dict.fromkeys(matched, "dropped on request")
    return dropped


def side_files(inputs: Inputs) -> dict[str, bytes]:
    return {name: inputs.contents[blob] for name, blob in inputs.request.source.side_files.items()}


def read_config(inputs: Inputs) -> dict[str, Any]:
    return parse_json_object(side_files(inputs)["config.json"], f"config.json of {inputs.request.source.id}")


def model_tokens(model: Model) -> list[str]:
    """Also of a GGUF whose tokenizer only llama.cpp has."""
    if model.header and not model.can_run:
        return model.header.fields["tokenizer.ggml.tokens"].value
    return model.tokenizer.tokens


def _has_own_head(model: Model) -> bool:
    """Also if an adapter changes the two in different ways. Where it replaces both, they may be equal."""

    def change(name: str) -> object:
        merge = model.merges.get(name)
        return merge and (merge.parts.keys(), merge.parts["start"] in model.source.weights[-1].tensors)

    pairs = model.checkpoint.tied_copies.items()
    return model.source.has_own_head or any(change(name) != change(copy.name) for name, copy in pairs)


def _described(model: Model, entries: Mapping[str, TensorEntry]) -> Model:
    from workers.model import library
    from workers.model.description import describe
    from workers.model.matching import match_safetensors

    name, classes = model.source.id, model.config.get("architectures")
    if library.is_known(model.model_type):
        check_declared_sizes(model.config, {key: entry.shape for key, entry in entries.items()}, name)
    description = describe(model.config, name)
    try:
        model = replace(model, checkpoint=match_safetensors(entries, description, name, model.config))
    except InputError as error:
        if isinstance(classes, list) and classes and not str(classes[0]).endswith(_WRITES_TEXT):
            raise Unsupported(f"{name} is a {classes[0]}, which does not predict tokens.") from None
        if "auto_map" in model.config:  # The model's own code may hold other tensors than transformers' does.
            raise Unsupported(str(error)) from None
        raise
    untied = with_settings(model.config, tie_word_embeddings=False)
    if model.checkpoint.tied_copies and _has_own_head(model) and untied != model.config:
        said = (
            "config.json ties the head to the embeddings, but they differ. As in transformers, both are kept."
        )
        return _described(replace(model, config=untied, warnings=(*model.warnings, said)), entries)
    if ignored := [key for key, why in model.checkpoint.dropped.items() if why == NOT_IN_CONFIG]:
        said = f"config.json has no place for {some(ignored)}. As in transformers, that is left out."
        model = replace(model, warnings=(*model.warnings, said))
    for spec in model.tensors:
        kind = model.source_type(spec)
        if kind not in FLOAT_TYPES and not (spec.role == Role.VECTOR and can_decode(kind)):
            raise InputError(
                f"{model.source_name(spec)} of {name} is {kind}. Give weights in {', '.join(FLOAT_TYPES)}."
            )
    tokenizer = read_tokenizer(model.side_files, description.vocabulary_size)
    release_free_memory()  # Loading a large vocabulary leaves hundreds of megabytes behind.
    return replace(model, runnable=(description, tokenizer))


def _from_safetensors(inputs: Inputs, entries: Mapping[str, TensorEntry]) -> Model:
    source, config = inputs.request.source, read_config(inputs)
    check_experts_in_all(config, source.id)
    declared = config.get("quantization_config") or language_config(config).get("quantization_config")
    if not declared and "hf_quant_config.json" in source.side_files:
        declared = {"quant_method": "modelopt"}
    unpacked = unpack_safetensors(entries, declared, source.id, inputs.request.recipe.allow_requantize)
    model = Model(source, side_files(inputs), Checkpoint([], {}), unpacked.parts, config)
    model, merged = with_adapter(model, unpacked.entries, inputs)
    try:
        model = _described(model, merged)
    except Unsupported as error:
        apart = with_cuts(merged, cuts := cuts_by_shape(merged))
        model = replace(
            model, checkpoint=Checkpoint(specs_from_names(apart.values()), apart, cuts=cuts), runnable=error
        )
    model.checkpoint.dropped.update(unpacked.dropped)
    return with_checked_merges(model, inputs)


def _from_gguf(inputs: Inputs, entries: Mapping[str, TensorEntry], metadata: bytes) -> Model:
    from workers.containers.gguf.as_source import described_gguf

    source, cuts = inputs.request.source, gguf_cuts(entries.values())
    unpacked = unpack_gguf(with_cuts(entries, cuts), source.id, inputs.request.recipe.allow_requantize)
    specs = [spec_from_gguf_name(entry) for entry in unpacked.entries.values()]
    by_names = Checkpoint(specs, unpacked.entries, cuts=cuts, dropped=unpacked.dropped)
    model = Model(source, {}, by_names, unpacked.parts, header=parse_gguf(metadata, source.id))
    try:
        return described_gguf(model)
    except Unsupported as error:
        return replace(model, runnable=error)


def read_model(inputs: Inputs) -> Model:
    """A model that we cannot run is not refused here, but by whatever needs to run it."""
    source = inputs.request.source
    entries = entries_by_name(source)
    cuts = gguf_cuts(entries.values()) if source.gguf_metadata else cuts_by_shape(entries)
    stack_of = {name: name for name in entries} | {e.name: name for name in cuts for e in cuts[name]}
    named = dropped_on_request(stack_of, inputs.request.recipe.drop_tensors)
    dropped = {stack_of[name]: why for name, why in named.items()}
    entries = {name: entry for name, entry in entries.items() if name not in dropped}
    try:
        if source.gguf_metadata:
            model = _from_gguf(inputs, entries, inputs.contents[source.gguf_metadata])
        else:
            model = _from_safetensors(inputs, entries)
    except InputError as error:
        raise InputError(f"After --drop-tensors: {error}" if dropped else str(error)) from None
    model.checkpoint.dropped.update(dropped)
    return model
