"""The language model of a multimodal checkpoint, under flat names and a config that agrees with them."""

from typing import Any

from workers.architectures import language_config

FLAT_PREFIXES = {
    "model.language_model.": "model.",
    "language_model.model.": "model.",
    "language_model.lm_head.": "lm_head.",
}
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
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
    if not has_tower_settings(config):
        return dict(config)
    text = {key: value for key, value in language_config(config).items() if key not in _TOWER_CONFIGS}
    text |= {key: config[key] for key in _SHARED_KEYS if text.get(key) is None and key in config}
    if not _declared_class(text).endswith("ForCausalLM"):
        own_type, outer = str(text.get("model_type")), _declared_class(config)
        is_one_family = outer and own_type.startswith(str(config.get("model_type")))
        family = outer.partition("For")[0] if is_one_family else own_type.removesuffix("_text").capitalize()
        text["architectures"] = [family.replace("_moe", "Moe") + "ForCausalLM"]
    return text
