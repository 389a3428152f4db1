"""The supported architectures, by the `model_type` in config.json."""

from collections.abc import Collection, Mapping
from typing import Any

from pydantic import ValidationError

from cluster.documents import describe_invalid
from cluster.errors import InputError
from workers.architectures.base import Architecture
from workers.architectures.gpt2 import Gpt2
from workers.architectures.llama import Llama
from workers.architectures.mistral import Mistral
from workers.architectures.qwen import Qwen2, Qwen3, Qwen3Moe
from workers.architectures.qwen35 import Qwen35, Qwen35Moe
from workers.architectures.rope import ROPE_DIVISORS

ARCHITECTURES: dict[str, type[Architecture]] = {
    "gpt2": Gpt2,
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "qwen3_5_text": Qwen35,
    "qwen3_5_moe_text": Qwen35Moe,
}
_WITH_TOWERS = {"qwen3_5": "qwen3_5_text", "qwen3_5_moe": "qwen3_5_moe_text"}


class Unsupported(InputError):
    """We cannot run this model. What needs no forward pass and no conversion may still be made of it."""


def language_config(config: dict[str, Any]) -> dict[str, Any]:
    """The language model's own settings, out of a multimodal config."""
    inner = config.get("text_config")
    text = dict(inner if isinstance(inner, dict) else config)
    if config.get("tie_word_embeddings"):
        text["tie_word_embeddings"] = True
    if model_type := _WITH_TOWERS.get(str(config.get("model_type"))):
        text["model_type"] = model_type
    return text


def _validated(config: dict[str, Any], where: str) -> Architecture:
    try:
        return ARCHITECTURES[config["model_type"]].model_validate(config)
    except ValidationError as error:
        raise Unsupported(f"{where} has wrong or unsupported settings: {describe_invalid(error)}.") from None


def read_architecture(config: dict[str, Any], model: str, names: Collection[str] = ()) -> Architecture:
    """`names` are the checkpoint's tensors, which say better than its config whether it has an MTP layer."""
    model_type = config.get("model_type")
    if str(model_type) not in ARCHITECTURES | _WITH_TOWERS:
        raise Unsupported(
            f"The architecture of {model}, {model_type!r}, is not supported. "
            f"These are: {', '.join([*ARCHITECTURES, *_WITH_TOWERS])}."
        )
    ours = {"has_mtp": "mtp.fc.weight" in names, "rope_divisors": None}
    return _validated(language_config(config) | ours, f"config.json of {model}")


def architecture_of_gguf(metadata: Mapping[str, Any], model: str, names: Collection[str]) -> Architecture:
    name = metadata["general.architecture"]
    model_type = next((key for key, kind in ARCHITECTURES.items() if kind.gguf_name == name), None)
    if model_type is None:
        known = ", ".join(dict.fromkeys(kind.gguf_name for kind in ARCHITECTURES.values()))
        raise Unsupported(f"The architecture of {model}, {name!r}, is not supported. These are: {known}.")
    settings = {key.removeprefix(f"{name}."): value for key, value in metadata.items()}
    try:
        config = ARCHITECTURES[model_type].config_from_gguf(settings, names)
        config |= {"vocab_size": len(metadata["tokenizer.ggml.tokens"]), "model_type": model_type}
    except (KeyError, TypeError, ZeroDivisionError) as error:
        raise Unsupported(f"The header of {model} lacks a setting, or has a wrong one: {error}.") from None
    architecture = _validated(
        config | {"rope_divisors": metadata.get(ROPE_DIVISORS)}, f"The header of {model}"
    )
    if reason := architecture.gguf_refusal:
        raise Unsupported(f"The header of {model} has unsupported settings: {reason}.")
    return architecture
