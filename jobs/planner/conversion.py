"""Decides that a checkpoint becomes a GGUF by llama.cpp's own script, and reads the result as the source."""

from dataclasses import dataclass, replace

from cluster.errors import InputError
from jobs.planner.model import read_model
from jobs.planner.request import Inputs
from workers.containers.gguf.container import Gguf
from workers.containers.gguf.names import family_of
from workers.containers.gguf.tokenizer import tokenizer_metadata
from workers.model.model import Model
from workers.runtimes.conversion_script import SCRIPT_NAME, SCRIPT_SETTING, Script, find_script
from workers.sources.source import WeightFile
from workers.stages.convert import CONVERTED_NAME, Converted


@dataclass(frozen=True)
class Conversion:
    original: Model
    reason: str  # Why we do not export it ourselves.
    script: Script
    script_sha256: str

    @property
    def warning(self) -> str:
        return (
            f"{self.reason} So llama.cpp's {SCRIPT_NAME} converts it. Every measurement starts from that "
            "GGUF, and nothing checks it against the checkpoint."
        )


def _why_not_exported(model: Model) -> InputError | None:
    """What a family of ours has no place for is the checkpoint's own fault, and no reason."""
    family = family_of(model)
    try:
        if family and not family.refusal():
            tokenizer_metadata(model.tokenizer)
        else:
            Gguf().map_tensors(model)
    except InputError as error:
        return error
    return None


def plan_conversion(inputs: Inputs, model: Model, refusal: InputError) -> Conversion:
    """Raises `refusal`, which our own way has met, unless the script is a way around it."""
    recipe, name = inputs.request.recipe, model.source.id
    variants = recipe.variants if inputs.request.kind == "quantize" else ()
    safetensors = [variant.label for variant in variants if recipe.settled(variant).scheme]
    wants_gguf = not variants or len(safetensors) < len(variants)
    cause = _why_not_exported(model) if wants_gguf and not model.header else None
    if not (cause and str(cause) in str(refusal)):
        raise refusal from None
    if not (script := find_script()):
        raise InputError(
            f"{refusal} If llama.cpp supports this model, set {SCRIPT_SETTING} to its {SCRIPT_NAME}, "
            "and the GGUF is made by that."
        ) from None
    limit = f"{name} becomes a GGUF by {SCRIPT_NAME}, which"
    if safetensors:
        raise InputError(
            f"{limit} gives the job its only source. "
            f"Make {safetensors[0]} in another job, with another --name."
        ) from None
    if model.source.adapter:
        raise InputError(f"{limit} takes no adapter. Merge it with peft first.") from None
    if recipe.drop_tensors:
        raise InputError(f"{limit} chooses the tensors itself. Remove --drop-tensors.") from None
    return Conversion(model, str(cause).partition(". ")[0].removesuffix(".") + ".", script, script.digest())


def converted_model(inputs: Inputs, converted: Converted, metadata: bytes) -> Model:
    """Its file is in the store, and so has no location."""
    facts = converted.model_dump(include={"size", "sha256"})
    file = WeightFile(name=CONVERTED_NAME, location="", stamp="", tensors=converted.entries, **facts)
    source = inputs.request.source.model_copy(
        update={"weights": (file,), "gguf_metadata": converted.metadata}
    )
    request = inputs.request.model_copy(update={"source": source})
    return read_model(replace(inputs, request=request, contents={converted.metadata: metadata}))
