"""The language model of a multimodal checkpoint, under flat names and a config that agrees with them."""

from typing import Any

from cluster.errors import InputError
from workers.architectures import language_config

FLAT_PREFIXES = {
    "model.language_model.": "model.",
    "language_model.model.": "model.",
    "language_model.lm_head.": "lm_head.",
}
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_FAMILIES = {
    "gemma3_text": "Gemma3",
    "llama": "Llama",
    "mistral": "Mistral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3Moe",
    "qwen3_5_text": "Qwen3_5",
    "qwen3_5_moe_text": "Qwen3_5Moe",
}
_TOWER_CONFIGS = ("vision_config", "audio_config")
_SHARED_KEYS = ("dtype", "torch_dtype", "bos_token_id", "eos_token_id", "pad_token_id", "quantization_config")


def renamed(name: str, prefixes: dict[str, str]) -> str:
    """The first prefix that fits is replaced."""
    old = next((old for old in prefixes if name.startswith(old)), None)
    return name if old is None else prefixes[old] + name.removeprefix(old)


def _declared_class(config: dict[str, Any]) -> str:
    classes = config.get("architectures")
    return str(classes[0]) if isinstance(classes, list) and classes else ""


def has_tower_settings(config: dict[str, Any]) -> bool:
    return any(config.get(key) for key in ("text_config", *_TOWER_CONFIGS))


def declares_towers(config: dict[str, Any]) -> bool:
    return has_tower_settings(config) and not _declared_class(config).endswith("ForCausalLM")


def text_only_config(config: dict[str, Any]) -> dict[str, Any]:
    text = dict(config)
    if has_tower_settings(config):
        text = {key: value for key, value in language_config(config).items() if key not in _TOWER_CONFIGS}
        text |= {key: config[key] for key in _SHARED_KEYS if text.get(key) is None and key in config}
    if _declared_class(text).endswith("ForCausalLM"):
        return text
    if family := _FAMILIES.get(str(text.get("model_type"))):
        return text | {"architectures": [f"{family}ForCausalLM"]}
    if has_tower_settings(config):
        raise InputError(
            f"No text-only class is known for {text.get('model_type')}. "
            "If a runtime has one, name it in config.json under text_config.architectures."
        )
    return text
