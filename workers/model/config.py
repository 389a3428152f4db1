"""Reduces config.json to settings. What names code, or changes no logit, never reaches transformers."""

import re
from collections.abc import Mapping
from typing import Any

from cluster.errors import InputError

MAX_BLOCKS = MAX_EXPERTS = 1024
MAX_EXPERTS_IN_ALL = 2**17
MAX_DEPTH = 16
_MAX_SMALL = 1024  # For the settings of _ALWAYS_SMALL.
_SLACK = 4  # Some families count a block twice, or declare a width that they then divide.
TOWER_CONFIGS = ("vision_config", "audio_config")
_NAMES_CODE = (
    r"auto_map|custom_pipelines|configuration_files|quantization_config|_.*|.*(implementation|backbone).*"
)
_CHANGES_NO_LOGIT = (
    r"architectures|transformers_version|(torch_)?dtype|use_cache|return_dict|gradient_checkpointing"
    r"|output_(attentions|hidden_states|router_logits)|id2label|label2id|num_labels"
)
_COUNTS = r"(n|num)_(\w+_)?(layers?|blocks|experts)|(de|en)coder_layers|moe_num_experts|depth"
_WIDTHS = r"(\w+_)?((hidden|intermediate|vocab|state|ffn)_size|dim|rank|topk)|n_(embd|inner)|d_\w+"
_ALWAYS_SMALL = r"(\w+_)?(heads?|head_dim|kernel(_dim|_size)?|d_conv|conv_L_cache|iters|num_inputs)"


def has_tower_settings(config: dict[str, Any]) -> bool:
    return any(config.get(key) for key in ("text_config", *TOWER_CONFIGS))


def with_settings(config: dict[str, Any], **settings: Any) -> dict[str, Any]:
    """A multimodal config states some settings twice."""
    if not isinstance(config.get("text_config"), dict):
        return config | settings
    outer = {key: value for key, value in settings.items() if key in config or key == "tie_word_embeddings"}
    return config | outer | {"text_config": config["text_config"] | settings}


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


def check_experts_in_all(config: dict[str, Any], model: str) -> None:
    counts = {
        key: value
        for key, value in language_config(config).items()
        if re.fullmatch(_COUNTS, key) and type(value) is int
    }
    blocks = max((count for key, count in counts.items() if "expert" not in key), default=1)
    experts = max((count for key, count in counts.items() if "expert" in key), default=1)
    if experts > 1 and blocks * experts > MAX_EXPERTS_IN_ALL:
        raise InputError(
            f"config.json of {model} declares {blocks:,} blocks of {experts:,} experts, "
            f"over the limit of {MAX_EXPERTS_IN_ALL:,} experts in all. Correct it."
        )


def check_declared_sizes(config: dict[str, Any], shapes: Mapping[str, tuple[int, ...]], model: str) -> None:
    """Building a model costs what its config declares, so first see that the weights could be its own."""
    text = _cleaned(language_config(config), f"config.json of {model}", 0)
    counts = {key: value for key, value in text.items() if type(value) is int}
    held = len({found[0] for name in shapes if (found := re.search(r"\.\d+\.", name))})
    longest = max((size for shape in shapes.values() for size in shape), default=0)
    limits = {key: _SLACK * max(longest, 2**12) for key in counts if re.fullmatch(_WIDTHS, key)}
    limits |= {key: _MAX_SMALL for key in counts if re.fullmatch(_ALWAYS_SMALL, key)}
    limits |= {
        key: _SLACK * max(held, 16) for key in counts if re.fullmatch(_COUNTS, key) and "expert" not in key
    }
    if key := next((key for key, limit in limits.items() if counts[key] > limit), None):
        raise InputError(
            f"config.json of {model} gives {key} as {counts[key]:,}, "
            f"and for weights of this size the limit is {limits[key]:,}. Both must come from the same model."
        )


def forward_settings(config: dict[str, Any], where: str) -> dict[str, Any]:
    """No text goes through a tower, so its settings are left out too."""
    return _cleaned({key: item for key, item in config.items() if key not in TOWER_CONFIGS}, where, 0)


def without_keys(config: dict[str, Any], keys: set[str]) -> dict[str, Any]:
    kept = {key: item for key, item in config.items() if key not in keys}
    return {key: without_keys(item, keys) if isinstance(item, dict) else item for key, item in kept.items()}
