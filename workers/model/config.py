"""Reduces config.json to settings. What names code, or changes no logit, never reaches transformers."""

import re
from typing import Any

from cluster.errors import InputError

MAX_BLOCKS = MAX_EXPERTS = 1024
MAX_DEPTH = 16
TOWER_CONFIGS = ("vision_config", "audio_config")
_NAMES_CODE = (
    r"auto_map|custom_pipelines|configuration_files|quantization_config|_.*|.*(implementation|backbone).*"
)
_CHANGES_NO_LOGIT = (
    r"architectures|transformers_version|(torch_)?dtype|use_cache|return_dict|gradient_checkpointing"
    r"|output_(attentions|hidden_states|router_logits)|id2label|label2id|num_labels"
)
_COUNTS = r"(n|num)_(\w+_)?(layers?|blocks|experts)|(de|en)coder_layers|moe_num_experts|depth"


def language_config(config: dict[str, Any]) -> dict[str, Any]:
    """The language model's own settings, out of a multimodal config."""
    inner = config.get("text_config")
    text = dict(inner if isinstance(inner, dict) else config)
    return text | {"tie_word_embeddings": True} if config.get("tie_word_embeddings") else text


def _cleaned(value: Any, where: str, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise InputError(f"{where} is nested deeper than the limit of {MAX_DEPTH} levels.")
    if isinstance(value, list):
        return [_cleaned(item, where, depth + 1) for item in value]
    if not isinstance(value, dict) or "__float__" in value:  # That is how transformers saves infinity.
        return value
    for key, count in value.items():
        # transformers makes lists of these lengths before anything can be checked.
        if re.fullmatch(_COUNTS, key) and isinstance(count, int) and count > MAX_BLOCKS:
            raise InputError(f"{where} gives {key} as {count:,}, over the limit of {MAX_BLOCKS:,}.")
    unwanted = re.compile(f"{_NAMES_CODE}|{_CHANGES_NO_LOGIT}")
    return {
        key: _cleaned(item, where, depth + 1) for key, item in value.items() if not unwanted.fullmatch(key)
    }


def forward_settings(config: dict[str, Any], where: str) -> dict[str, Any]:
    """No text goes through a tower, so its settings are left out too."""
    return _cleaned({key: item for key, item in config.items() if key not in TOWER_CONFIGS}, where, 0)


def without_keys(config: dict[str, Any], keys: set[str]) -> dict[str, Any]:
    kept = {key: item for key, item in config.items() if key not in keys}
    return {key: without_keys(item, keys) if isinstance(item, dict) else item for key, item in kept.items()}
