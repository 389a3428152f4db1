"""Matches a tokenizer's splitting rules to the ones built into llama.cpp.

Going by the rules, not by a fingerprint of the vocabulary, lets fine-tunes with added tokens through.
"""

import json
from collections.abc import Mapping
from typing import Any

from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from cluster.errors import InputError
from workers.tokenizer.kimi import KIMI_PATTERN

_ENDING, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_WORDS = rf"{_ENDING}|{_LEAD}\p{{L}}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3_PATTERN = _WORDS + r"\p{N}{1,3}" + _REST
QWEN2_PATTERN = _WORDS + r"\p{N}" + _REST
QWEN35_PATTERN = QWEN2_PATTERN.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"
_REST_WITH_SLASH = _REST.replace(r"[\r\n]*", r"[\r\n/]*")
TEKKEN_PATTERN = "|".join([*_CASED, r"\p{N}"]) + _REST_WITH_SLASH
O200K_PATTERN = f"{_ENDING}?|".join([*_CASED, r"\p{N}{1,3}"]) + _REST_WITH_SLASH
DEEPSEEK3_PATTERNS = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
)
# Other ways to write the same rule.
_SPELLINGS = {"\r\n": r"\r\n", "'(?i:[sdmt]|ll|ve|re)": _ENDING, r"|\s*[\r\n]|": r"|\s*[\r\n]+|"}

# The steps, and whether a word that is in the vocabulary skips merging.
_SPLITTERS: dict[tuple[tuple[str, ...], bool], str] = {
    (("gpt2 words", "bytes"), False): "gpt-2",
    (("digits", "gpt2 words", "bytes"), False): "smollm",
    ((LLAMA3_PATTERN, "bytes"), True): "llama-bpe",
    ((LLAMA3_PATTERN, "bytes"), False): "smaug-bpe",
    ((QWEN2_PATTERN, "bytes"), False): "qwen2",
    ((QWEN35_PATTERN, "bytes"), False): "qwen35",
    ((TEKKEN_PATTERN, "bytes"), True): "tekken",
    ((*DEEPSEEK3_PATTERNS, "bytes"), False): "deepseek-v3",
    ((O200K_PATTERN, "bytes"), False): "gpt-4o",
    # llama.cpp skips no merging for these. Their merges are made from ranks, and so lead to the same words.
    ((O200K_PATTERN, "bytes"), True): "gpt-4o",
    ((KIMI_PATTERN, "bytes"), True): "kimi-k2",
}
# llama.cpp's other names for the same rules, which a GGUF source may have.
SAME_RULES = {
    "gpt-2": ("phi-2", "olmo", "mpt", "granite-docling"),
    "smollm": ("refact", "starcoder", "command-r"),
    "llama-bpe": ("llama3", "llama-v3", "falcon3", "lfm2"),
    "smaug-bpe": ("dbrx", "glm4", "chatglm-bpe"),
    "qwen2": ("deepseek-r1-qwen",),
    "gpt-4o": ("llama4", "minimax-m2"),
}


def _flatten(step: dict[str, Any] | None) -> list[dict[str, Any]]:
    if not step or step["type"] != "Sequence":
        return [step] if step else []
    parts = step.get("pretokenizers") or step.get("normalizers") or []
    return [inner for part in parts for inner in _flatten(part)]


def _respelled(pattern: str) -> str:
    for theirs, ours in _SPELLINGS.items():
        pattern = pattern.replace(theirs, ours)
    return pattern + "+" if pattern.endswith(r"|\s+(?!\S)|\s") else pattern


def _rules(step: dict[str, Any]) -> list[str]:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return ["gpt2 words", "bytes"] if step.get("use_regex", True) else ["bytes"]
        case {"type": "Digits", "individual_digits": True}:
            return ["digits"]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return [_respelled(pattern)]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True}:
            return [_respelled(pattern)]  # It keeps only the matches, and such patterns match everything.
    return [json.dumps(step)]


def _unsupported(steps: list[dict[str, Any]]) -> InputError:
    return InputError(
        "The tokenizer prepares text in a way that has no known match in llama.cpp, so a GGUF would give "
        f"other token ids: {json.dumps(steps)[:400]}. Supported are SentencePiece BPE and the rules of "
        f"{', '.join(dict.fromkeys(_SPLITTERS.values()))}. Make a safetensors variant."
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


def splitter_of(fields: Mapping[str, Any]) -> str | None:
    """Our name for the rules of a GGUF. `fields` are the keys under `tokenizer.ggml.`."""
    stated = fields.get("pre")
    return next((name for name, others in SAME_RULES.items() if stated in others), stated)


def byte_level_tokenizer(fields: Mapping[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    """The inverse of `llama_cpp_splitter`."""
    found = [key for key, name in _SPLITTERS.items() if name == splitter_of(fields)]
    if fields["model"] != "gpt2" or not found:
        raise ValueError(f"no rules are known for {fields['model']}, {fields.get('pre')}")
    rules, skips_merges = found[0]
    merges = [tuple(merge.split(" ")) for merge in fields["merges"]]
    backend = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=skips_merges))
    steps: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] if "digits" in rules else []
    patterns = [rule for rule in rules if rule not in ("digits", "gpt2 words", "bytes")]
    steps += [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex="gpt2 words" in rules))
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return backend


def prepends_space(described: dict[str, Any]) -> bool:
    """For SentencePiece BPE: whether each text gets a leading space."""
    steps = _flatten(described.get("normalizer")) + _flatten(described.get("pre_tokenizer"))
    prepends = has_no_spaces = False
    for step in steps:
        match step:
            case {"type": "Prepend", "prepend": "▁"}:
                prepends = True
            case {"type": "Metaspace", "replacement": "▁"} if not step.get("split"):
                prepends |= step.get("prepend_scheme", "always") != "never"
            case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                has_no_spaces = True
            case {"type": "Replace", "pattern": {"Regex": r"\A▁"}, "content": "▁▁"}:
                pass  # A text that begins with a space gets another, as in llama.cpp.
            case {"type": "Split", "pattern": {"String": " "}, "invert": False} if has_no_spaces:
                pass  # Gemma's, which finds nothing to split at.
            case _:
                raise _unsupported(steps)
    return prepends
