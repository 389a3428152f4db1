"""Matches a tokenizer's splitting rules to the ones built into llama.cpp.

Going by the rules, not by a fingerprint of the vocabulary, lets fine-tunes with added tokens through.
"""

import json
from collections.abc import Mapping
from typing import Any

from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from cluster.errors import InputError

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3_PATTERN = _WORDS + r"\p{N}{1,3}" + _REST
QWEN2_PATTERN = _WORDS + r"\p{N}" + _REST
QWEN35_PATTERN = QWEN2_PATTERN.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN_PATTERN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*|\p{{N}}"
    + _REST.replace(r"[\r\n]*", r"[\r\n/]*")
)

# The steps, and whether a word that is in the vocabulary skips merging.
_SPLITTERS = {
    (("gpt2 words", "bytes"), False): "gpt-2",
    (("digits", "gpt2 words", "bytes"), False): "smollm",
    ((LLAMA3_PATTERN, "bytes"), True): "llama-bpe",
    ((LLAMA3_PATTERN, "bytes"), False): "smaug-bpe",
    ((QWEN2_PATTERN, "bytes"), False): "qwen2",
    ((QWEN35_PATTERN, "bytes"), False): "qwen35",
    ((TEKKEN_PATTERN, "bytes"), True): "tekken",
}


def _flatten(step: dict[str, Any] | None) -> list[dict[str, Any]]:
    if not step or step["type"] != "Sequence":
        return [step] if step else []
    parts = step.get("pretokenizers") or step.get("normalizers") or []
    return [inner for part in parts for inner in _flatten(part)]


def _rules(step: dict[str, Any]) -> list[str]:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return ["gpt2 words", "bytes"] if step.get("use_regex", True) else ["bytes"]
        case {"type": "Digits", "individual_digits": True}:
            return ["digits"]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return [pattern]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True}:
            return [pattern]  # It keeps only the matches, and the known patterns match everything.
    return [json.dumps(step)]


def _unsupported(steps: list[dict[str, Any]]) -> InputError:
    return InputError(
        "The tokenizer prepares text in a way that has no known match in llama.cpp, so a GGUF would give "
        f"other token ids: {json.dumps(steps)[:400]}. Supported are SentencePiece BPE and the rules of "
        f"{', '.join(_SPLITTERS.values())}. Make a safetensors variant."
    )


def llama_cpp_splitter(described: dict[str, Any]) -> str:
    """The value of `tokenizer.ggml.pre` for a byte-level BPE tokenizer."""
    normalizers, steps = _flatten(described.get("normalizer")), _flatten(described.get("pre_tokenizer"))
    rules = tuple(rule for step in steps for rule in _rules(step))
    name = _SPLITTERS.get((rules, bool(described["model"].get("ignore_merges"))))
    # llama.cpp does not normalize, but NFC leaves nearly all real text as it is.
    if name is None or any(step["type"] != "NFC" for step in normalizers):
        raise _unsupported(normalizers + steps)
    return name


def byte_level_tokenizer(fields: Mapping[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    """The inverse of `llama_cpp_splitter`. `fields` are the keys under `tokenizer.ggml.`."""
    found = [key for key, name in _SPLITTERS.items() if name == fields.get("pre")]
    if fields["model"] != "gpt2" or not found:
        raise ValueError(f"no rules are known for {fields['model']}, {fields.get('pre')}")
    (*rules, last, _), skips_merges = found[0]
    merges = [tuple(merge.split(" ")) for merge in fields["merges"]]
    backend = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=skips_merges))
    steps: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] if "digits" in rules else []
    if last != "gpt2 words":
        steps.append(pre_tokenizers.Split(Regex(last), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=last == "gpt2 words"))
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return backend


def prepends_space(described: dict[str, Any]) -> bool:
    """For SentencePiece BPE: whether each text gets a leading space."""
    steps = _flatten(described.get("normalizer")) + _flatten(described.get("pre_tokenizer"))
    prepends = False
    for step in steps:
        match step:
            case {"type": "Prepend", "prepend": "▁"}:
                prepends = True
            case {"type": "Metaspace", "replacement": "▁"} if not step.get("split"):
                prepends |= step.get("prepend_scheme", "always") != "never"
            case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                pass
            case {"type": "Replace", "pattern": {"Regex": r"\A▁"}, "content": "▁▁"}:
                pass  # A text that begins with a space gets another, as in llama.cpp.
            case _:
                raise _unsupported(steps)
    return prepends
