"""A source's tokenizer: encoding text with it, and stating it in GGUF so that llama.cpp agrees."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gguf import GGUFValueType, TokenType

from cluster.errors import InputError
from workers.containers.gguf.header import Metadata, Typed
from workers.data.text import parse_json_object
from workers.tokenizer.chat import read_chat_templates
from workers.tokenizer.encoder import Encoder, EncoderSettings
from workers.tokenizer.vocabulary import Vocabulary, added_tokens, from_sentencepiece, from_tokenizer_json

_SPECIAL_KEYS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}


@dataclass(frozen=True)
class SourceTokenizer:
    encoder: Encoder
    file: bytes  # What `encoder` was made from.
    tokens: list[str]
    special_texts: dict[str, str]  # Such as `bos_token`, for chat templates.
    chat_template: str | None
    gguf_metadata: Metadata
    warnings: list[str]
    stop_ids: tuple[int, ...]


def _special_ids(vocabulary: Vocabulary, documents: Mapping[str, dict[str, Any]]) -> dict[str, int]:
    """The tokenizer's own files outrank config.json, which is often stale."""
    ids_by_text = {text: index for index, text in enumerate(vocabulary.tokens)}
    named = documents["special_tokens_map.json"] | documents["tokenizer_config.json"]
    found = {}
    for role in _SPECIAL_KEYS:
        token = named.get(f"{role}_token")
        text = token.get("content") if isinstance(token, dict) else token
        declared = documents["config.json"].get(f"{role}_token_id")
        choices = [ids_by_text.get(text or ""), *(declared if isinstance(declared, list) else [declared])]
        choices.append(vocabulary.default_ids.get(role))
        if usable := [
            index for index in choices if type(index) is int and 0 <= index < len(vocabulary.tokens)
        ]:
            found[role] = usable[0]
    if "eos" not in found:
        raise InputError("The model names no end-of-text token. Set eos_token in tokenizer_config.json.")
    found.setdefault("bos", found["eos"])  # llama.cpp would take token 11.
    return found


def _read(files: Mapping[str, bytes], vocab_size: int, for_gguf: bool) -> SourceTokenizer:
    names = [
        "added_tokens",
        "config",
        "generation_config",
        "special_tokens_map",
        "tokenizer",
        "tokenizer_config",
    ]
    documents = {
        f"{name}.json": parse_json_object(files.get(f"{name}.json", b"{}"), f"{name}.json") for name in names
    }
    if isinstance(inner := documents["config.json"].get("text_config"), dict):
        documents["config.json"] |= inner
    settings, described = documents["tokenizer_config.json"], documents["tokenizer.json"]
    if "tokenizer.model" in files and (not described or described["model"].get("byte_fallback")):
        vocabulary = from_sentencepiece(files["tokenizer.model"])
    elif described:
        vocabulary = from_tokenizer_json(described, for_gguf)
    else:
        raise InputError(
            "The model has neither tokenizer.json nor tokenizer.model. If it has vocab.json and merges.txt, "
            "load its tokenizer with transformers and save it again."
        )
    added = added_tokens(documents)
    vocabulary.finish(added, vocab_size)
    ids = _special_ids(vocabulary, documents)

    # Truncation and padding are settings for training, which some models were saved with.
    untruncated = {**described, "truncation": None, "padding": None}
    file = json.dumps(untruncated).encode() if described else files["tokenizer.model"]
    control = {
        text: i for i, text in enumerate(vocabulary.tokens) if vocabulary.types[i] == TokenType.CONTROL
    }
    plain = {token.text: token.id for token in added if token.text not in control}
    encoding = EncoderSettings(
        is_json=bool(described),
        control_tokens={} if described else control,
        added_tokens={} if described else plain,
    )
    encoder = Encoder(file, encoding)
    before, after = encoder.wrapping()
    adds_bos = bool(before) or bool(settings.get("add_bos_token", not described))
    if before:
        ids["bos"] = before[0]
    encoder.settings = encoding.model_copy(update={"bos": ids["bos"] if adds_bos else None})

    metadata: Metadata = {
        **vocabulary.settings,
        "tokens": vocabulary.tokens,
        "token_type": Typed(GGUFValueType.INT32, vocabulary.types),
        **({"scores": Typed(GGUFValueType.FLOAT32, vocabulary.scores)} if vocabulary.scores else {}),
        **{f"{_SPECIAL_KEYS[role]}_token_id": index for role, index in ids.items()},
        "add_bos_token": adds_bos,
        "add_eos_token": bool(after) or bool(settings.get("add_eos_token")),
    }
    stops = documents["generation_config.json"].get("eos_token_id")
    stops = stops if isinstance(stops, list) else [stops]
    others_that_stop = [i for i in stops if type(i) is int and 0 <= i < vocab_size and i != ids["eos"]]
    if len(others_that_stop) == 1:  # Llama 3 has several, which llama.cpp knows by their text.
        metadata["eot_token_id"] = others_that_stop[0]
    metadata = {f"tokenizer.ggml.{key}": value for key, value in metadata.items()}
    templates = read_chat_templates(files, settings)
    for name, template in templates.items():
        metadata["tokenizer.chat_template" + ("" if name == "default" else f".{name}")] = template
    if others := sorted(templates.keys() - {"default"}):
        metadata["tokenizer.chat_templates"] = others
    texts = {f"{role}_token": vocabulary.tokens[index] for role, index in ids.items()}
    flagged = ", ".join([token.text for token in added if token.has_matching_flags][:5])
    warnings = [f"llama.cpp ignores lstrip, rstrip and single_word, so ids may differ beside {flagged}."]
    chat = templates.get("default")
    warnings = warnings if flagged and for_gguf else []
    stop_ids = (ids["eos"], *others_that_stop)
    return SourceTokenizer(encoder, file, vocabulary.tokens, texts, chat, metadata, warnings, stop_ids)


def read_tokenizer(files: Mapping[str, bytes], vocab_size: int, for_gguf: bool = True) -> SourceTokenizer:
    """`files` are the model's small files, by name."""
    try:
        return _read(files, vocab_size, for_gguf)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise InputError(
            f"The tokenizer's files are damaged ({type(error).__name__}: {error}). Copy them again."
        ) from None
