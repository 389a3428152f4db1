"""Plans a source that has a LoRA adapter as the model that merging will give."""

from dataclasses import replace
from typing import Any

from jobs.planner.request import Inputs
from workers.model.by_name import role_from_name
from workers.model.config import language_config, with_settings
from workers.model.model import Model
from workers.model.specs import Role
from workers.sources.adapter import (
    ADAPTER_CONFIG,
    HEAD,
    cannot_merge,
    check_merge,
    plan_merges,
    read_adapter_config,
)
from workers.tensors import TensorEntry


def _settings(model: Model, inputs: Inputs) -> dict[str, Any]:
    assert model.source.adapter is not None
    return read_adapter_config(inputs.contents[model.source.adapter.config], model.source.id)


def with_adapter(
    model: Model, base: dict[str, TensorEntry], inputs: Inputs
) -> tuple[Model, dict[str, TensorEntry]]:
    """Also returns the tensors as they will be."""
    source, config, warnings = model.source, model.config, []
    if source.adapter is None:
        return model, base
    entries, merges = plan_merges(source, base, _settings(model, inputs))
    if not merges:
        raise cannot_merge(source.id, "it has no tensors")
    if source.adapter.base is None:
        warnings.append(
            "The adapter is merged into the weights beside it. "
            f"If they have it already, remove {ADAPTER_CONFIG}."
        )
    for name in (name for name in merges if name in base and entries[name].shape != base[name].shape):
        if role_from_name(name, entries[name].shape) == Role.EMBEDDING:
            tokens, before = entries[name].shape[0], language_config(config).get("vocab_size")
            warnings.append(
                f"The adapter has {tokens:,} embeddings and its base {before}, so vocab_size follows it."
            )
            config = with_settings(config, vocab_size=tokens)
    return replace(model, config=config, merges=merges, warnings=tuple(warnings)), entries


def with_checked_merges(model: Model, inputs: Inputs) -> Model:
    """Only now is it known how the store will hold each tensor, and which are dropped."""
    if not model.merges:
        return model
    checkpoint, name = model.checkpoint, model.source.id
    if not model.can_run and (_settings(model, inputs).get("fan_in_fan_out") or HEAD in model.merges):
        raise cannot_merge(
            name, "it changes the head or transposed matrices, and the model cannot be run here"
        )
    held = {entry.name: entry for entry in [*checkpoint.entries.values(), *checkpoint.tied_copies.values()]}
    for target, merge in model.merges.items():
        if target in held:
            check_merge(merge, held[target], name)
        elif target not in checkpoint.dropped:
            raise cannot_merge(name, f"it changes {target}, which holds several matrices")
    return replace(model, merges={target: merge for target, merge in model.merges.items() if target in held})
