"""Kimi's tokenizer is published as tiktoken ranks, with code that is never run. This states it as data."""

import json
from base64 import b64decode
from collections.abc import Mapping

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from cluster.errors import InputError
from workers.data.text import parse_json_object

RANKS = "tiktoken.model"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD, _ENDING = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI_PATTERN = (
    rf"[\p{{Han}}]+|{_LEAD}{_UPPER}*{_LOWER}+{_ENDING}|{_LEAD}{_UPPER}+{_LOWER}*{_ENDING}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_RESERVED_IDS = 258  # They follow the ranks, and tokenizer_config.json names some of them.
_MAX_TOKEN_BYTES = 1024  # Finding a token's merges takes the square of its length.


def _vocabulary(ranks: bytes) -> dict[str, int]:
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    letters, vocabulary = bytes_to_unicode(), {}
    for token, rank in map(bytes.split, ranks.strip().splitlines()):
        vocabulary[b64decode(token, validate=True).decode("latin-1").translate(letters)] = int(rank)
    is_whole = vocabulary.keys() >= set(letters.values())
    if not is_whole or sorted(vocabulary.values()) != list(range(len(vocabulary))):
        raise ValueError("a rank or a single byte is missing")
    if max(map(len, vocabulary)) > _MAX_TOKEN_BYTES:
        raise ValueError(f"a token is over the limit of {_MAX_TOKEN_BYTES:,} bytes")
    return vocabulary


def _backend(ranks: bytes, added: Mapping[str, Mapping[str, str]]) -> Tokenizer:
    from transformers.tokenization_utils_base import generate_merges

    vocabulary, named = _vocabulary(ranks), {int(index): token for index, token in added.items()}
    if strays := [index for index in named if not 0 <= index - len(vocabulary) < _RESERVED_IDS]:
        raise ValueError(f"the added token {strays[0]} does not follow the {len(vocabulary):,} ranks")
    backend = Tokenizer(models.BPE(vocabulary, generate_merges(vocabulary), ignore_merges=True))
    only_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = pre_tokenizers.Split(Regex(KIMI_PATTERN), "isolated")
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.Sequence([words, only_bytes]),
        decoders.ByteLevel(),
    )
    for index in range(len(vocabulary), max(named, default=0) + 1):
        text = named[index]["content"] if index in named else f"<|reserved_token_{index}|>"
        backend.add_special_tokens([AddedToken(text, normalized=False)])
    return backend


def kimi_as_data(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """The files to use in place of the model's own, if its tokenizer is Kimi's."""
    saved = files.get("tokenizer_config.json", b"")
    if RANKS not in files or b"tokenization_kimi.TikTokenTokenizer" not in saved:
        return {}
    settings = parse_json_object(saved, "tokenizer_config.json")
    settings["tokenizer_class"] = "TokenizersBackend"
    settings.pop("auto_map", None)
    try:
        backend = _backend(files[RANKS], settings.get("added_tokens_decoder", {}))
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(
            f"{RANKS} or its added tokens are damaged ({error}). Copy the tokenizer from the original."
        ) from None
    return {
        "tokenizer.json": backend.to_str().encode(),
        "tokenizer_config.json": json.dumps(settings).encode(),
    }
