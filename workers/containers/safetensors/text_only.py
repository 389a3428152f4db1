"""The language model of a multimodal checkpoint, under a config that agrees with its flat names."""

from typing import Any

from cluster.errors import InputError
from workers.model.config import TOWER_CONFIGS, has_tower_settings, language_config

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_SHARED_KEYS = ("dtype", "torch_dtype", "bos_token_id", "eos_token_id", "pad_token_id", "quantization_config")


def _declared_class(config: dict[str, Any]) -> str:
    classes = config.get("architectures")
    return str(classes[0]) if isinstance(classes, list) and classes else ""


def declares_towers(config: dict[str, Any]) -> bool:
    return has_tower_settings(config) and not _declared_class(config).endswith("ForCausalLM")


def text_only_config(config: dict[str, Any]) -> dict[str, Any]:
    text = dict(config)
    if has_tower_settings(config):
        text = {key: value for key, value in language_config(config).items() if key not in TOWER_CONFIGS}
        text |= {key: config[key] for key in _SHARED_KEYS if text.get(key) is None and key in config}
        if config.get("eos_token_id") is not None:  # It is the outer one that transformers stops at.
            text["eos_token_id"] = config["eos_token_id"]
    elif _declared_class(text).endswith("ForCausalLM"):
        return text
    from workers.model.library import causal_class

    if known := causal_class(str(text.get("model_type"))):
        return text | {"architectures": [known]}
    if has_tower_settings(config) and not _declared_class(text).endswith("ForCausalLM"):
        raise InputError(
            f"No text-only class is known for {text.get('model_type')}. "
            "If a runtime has one, name it in config.json under text_config.architectures."
        )
    return text
