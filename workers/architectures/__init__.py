"""The supported architectures, by the `model_type` in config.json."""

from typing import Any

from pydantic import ValidationError

from cluster.documents import describe_invalid
from cluster.errors import InputError
from workers.architectures.base import Architecture
from workers.architectures.gpt2 import Gpt2
from workers.architectures.llama import Llama

ARCHITECTURES: dict[str, type[Architecture]] = {
    "gpt2": Gpt2,
    "llama": Llama,
}


def read_architecture(config: dict[str, Any], model: str) -> Architecture:
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in ARCHITECTURES:
        raise InputError(
            f"The architecture of {model}, {model_type!r}, is not supported. "
            f"These are: {', '.join(ARCHITECTURES)}."
        )
    if config.get("quantization_config"):
        raise InputError(f"{model} is already quantized. Give the model that it was made from.")
    try:
        return ARCHITECTURES[model_type].model_validate(config)
    except ValidationError as error:
        raise InputError(
            f"config.json of {model} has wrong or unsupported settings: {describe_invalid(error)}."
        ) from None
