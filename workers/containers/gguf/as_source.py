"""Reads a GGUF as the transformers model that it stands for."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cluster.errors import InputError
from workers.containers.gguf.families import FAMILIES, READ_BACK
from workers.containers.gguf.names import named_slots
from workers.containers.gguf.rope import ROPE_DIVISORS
from workers.containers.gguf.tokenizer import tokenizer_of_gguf
from workers.model.by_name import spec_from_gguf_name
from workers.model.checkpoint import check_complete, check_shapes, some
from workers.model.config import check_declared_sizes, check_experts_in_all
from workers.model.model import Model
from workers.model.network import Unsupported
from workers.model.specs import Part, TensorSpec


def _config(metadata: Mapping[str, Any], names: Mapping[str, object], model: str) -> dict[str, Any]:
    name = metadata["general.architecture"]
    model_type = next((key for key, family in READ_BACK.items() if family.name == name), None)
    if model_type is None:
        known = ", ".join(dict.fromkeys(family.name for family in READ_BACK.values()))
        raise Unsupported(
            f"The architecture of {model}, {name!r}, is not supported in a GGUF source. These are: {known}."
        )
    settings = {key.removeprefix(f"{name}."): value for key, value in metadata.items()}
    try:
        config = FAMILIES[model_type].config_from_gguf(settings, names)
        return {"model_type": model_type} | config | {"vocab_size": len(metadata["tokenizer.ggml.tokens"])}
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise Unsupported(f"The header of {model} lacks a setting, or has a wrong one: {error}.") from None


def _predicting(spec: TensorSpec) -> TensorSpec:
    """transformers does not run this block, so only the names tell which matrices read one input."""
    first_reader = re.sub(r"attn_[kv]\.", "attn_q.", spec.name).replace("ffn_up", "ffn_gate")
    return replace(spec, part=Part.PREDICTION, input=first_reader)


def described_gguf(model: Model) -> Model:
    """`model` knows its tensors by their names alone."""
    assert model.header is not None
    metadata, name, found = model.header.metadata, model.source.id, model.checkpoint.entries
    config = _config(metadata, found, name)
    check_experts_in_all(config, name)
    check_declared_sizes(config, {key: entry.shape for key, entry in found.items()}, name)
    from workers.model.description import describe  # Slow to import, and of no use for an unknown family.

    description = describe(config, name, tuple(metadata.get(ROPE_DIVISORS, ())))
    family = FAMILIES[description.config.model_type](description, config)
    if reason := family.refusal():
        raise Unsupported(f"The header of {name} has unsupported settings: {reason}.")
    slots = named_slots(description.specs.values(), family, description)
    shapes = {slot.key: slot.shape for slot in slots.values()}
    rest = [spec_from_gguf_name(entry) for key, entry in found.items() if key not in shapes]
    after_last = description.network.block_count if f"{family.name}.nextn_predict_layers" in metadata else -1
    predicting = [_predicting(spec) for spec in rest if spec.block == after_last]
    if extra := sorted({spec.name for spec in rest} - {ROPE_DIVISORS, *(spec.name for spec in predicting)}):
        raise Unsupported(f"{name} has tensors that {family.name} does not have here: {some(extra)}.")
    check_complete([key for key in shapes if key not in found], name)
    check_shapes(((key, found[key].shape, shape) for key, shape in shapes.items()), name)
    try:
        tokenizer = tokenizer_of_gguf(metadata)
    except InputError as error:
        raise Unsupported(str(error)) from None
    entries = {each: found[slot.key] for each, slot in slots.items()} | {
        s.name: found[s.name] for s in predicting
    }
    checkpoint = replace(
        model.checkpoint, tensors=[*description.specs.values(), *predicting], entries=entries
    )
    done = {each: slot.transform for each, slot in slots.items() if slot.transform}
    return replace(model, checkpoint=checkpoint, source_transforms=done, runnable=(description, tokenizer))
