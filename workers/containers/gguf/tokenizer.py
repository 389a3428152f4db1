"""States a tokenizer in a GGUF header so that llama.cpp agrees with it, and rebuilds one from a header."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any
from unicodedata import category, normalize

from gguf import GGUFValueType, TokenType
from tokenizers import AddedToken, Tokenizer, models, normalizers

from cluster.errors import InputError
from workers.containers.gguf.header import Metadata, Typed
from workers.containers.gguf.splitting import (
    byte_level_tokenizer,
    llama_cpp_splitter,
    prepends_space,
    splitter_of,
)
from workers.data.prompts import TOKENIZER_PROBES
from workers.tokenizer import Encoder, SourceTokenizer, read_tokenizer

_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_MATCHED_WHOLE = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
_STOPS_BY_TEXT = {
    *(f"<|{name}|>" for name in ("endoftext", "end_of_text", "eom_id", "eot_id", "im_end", "end")),
    *("<|return|>", "<|call|>", "<end_of_turn>", "<end_of_utterance>", "[EOS]", "[EOT]"),
    *("<eos>", "<turn|>", "<|tool_response>"),
}
# llama.cpp prints no control token, and its parser of Gemma 4's replies has to see these.
_GEMMA4_MARKERS = {'<|"|>'} | {
    form.format(name) for name in ("channel", "tool_call", "tool_response") for form in ("<|{}>", "<{}|>")
}
_NEVER_MERGED = -1e9


def _token_type(text: str, model: dict[str, Any], is_special: dict[str, bool]) -> int:
    if model["byte_fallback"] and text == model["unk_token"]:
        return TokenType.UNKNOWN
    if model["byte_fallback"] and re.fullmatch(r"<0x[0-9A-F]{2}>", text):
        return TokenType.BYTE
    if text in _GEMMA4_MARKERS:
        return TokenType.USER_DEFINED
    # Gemma 3 lists its runs of spaces as added tokens too. llama.cpp would print those with their ▁.
    if text in is_special and not (text in model["vocab"] and set(text) == {"▁"}):
        is_control = is_special[text] or re.fullmatch(r"<\|.*\|>", text)
        return TokenType.CONTROL if is_control else TokenType.USER_DEFINED
    return TokenType.NORMAL if text in model["vocab"] else TokenType.UNUSED


def _scores(tokenizer: SourceTokenizer, merges: list[list[str]]) -> list[float]:
    """llama.cpp merges by score. Those of tokenizer.model serve if they follow the order of the merges."""
    from sentencepiece import SentencePieceProcessor

    merged = ["".join(pair) for pair in merges]
    scores = {text: -float(rank) for rank, text in reversed(list(enumerate(merged)))}
    with suppress(RuntimeError):  # There is no such file, or it is of another kind.
        model = SentencePieceProcessor(model_proto=tokenizer.sentencepiece or b"none")
        own = {model.id_to_piece(index): model.get_score(index) for index in range(len(model))}
        if own.keys() >= scores.keys() and all(own[a] >= own[b] for a, b in pairwise(merged)):
            scores = own
    return [scores.get(text, _NEVER_MERGED) for text in tokenizer.tokens]


def _vocabulary_fields(tokenizer: SourceTokenizer) -> Metadata:
    """Keys under `tokenizer.ggml.`."""
    described = json.loads(tokenizer.encoder.file)
    model = described["model"]
    if model["type"] != "BPE":
        raise InputError(f"A GGUF needs a BPE tokenizer, not {model['type']}. Make a safetensors variant.")
    is_special = {token["content"]: token["special"] for token in described["added_tokens"]}
    types = [_token_type(text, model, is_special) for text in tokenizer.tokens]
    listed: Metadata = {"tokens": tokenizer.tokens, "token_type": Typed(GGUFValueType.INT32, types)}
    merges = [" ".join(pair) for pair in model["merges"]]
    if not model["byte_fallback"]:
        return {"model": "gpt2", "pre": llama_cpp_splitter(described), "merges": merges, **listed}
    prepends = prepends_space(described)
    # llama.cpp's gemma4 always adds BOS, and never a space.
    if is_special.keys() >= _GEMMA4_MARKERS and tokenizer.encoder.bos is not None and not prepends:
        return {"model": "gemma4", "add_space_prefix": False, "merges": merges, **listed}
    settings: Metadata = {"model": "llama", "pre": "default", "add_space_prefix": prepends}
    return {**settings, **listed, "scores": Typed(GGUFValueType.FLOAT32, _scores(tokenizer, model["merges"]))}


def _stops_by_text(tokens: Sequence[str]) -> list[int]:
    found = {text: index for index, text in enumerate(tokens) if text in _STOPS_BY_TEXT}
    if found.keys() >= {"<|return|>", "<|call|>"}:  # In gpt-oss, <|end|> only ends a message.
        found.pop("<|end|>", None)
    return list(found.values())


def _stop_fields(tokenizer: SourceTokenizer) -> Metadata:
    """Besides eos, llama.cpp stops at two ids from the header, and at some tokens that it knows by text."""
    others, known = tokenizer.stop_ids[1:], _stops_by_text(tokenizer.tokens)
    unknown = [index for index in others if index not in known]
    if len(unknown) > 2:
        raise InputError(
            f"The model stops at the ids {list(tokenizer.stop_ids)}, and a GGUF has room for three. "
            "Shorten eos_token_id in generation_config.json, or make a safetensors variant."
        )
    stated = others if len(others) == 1 else unknown
    return dict(zip(["eot_token_id", "eom_token_id"], stated, strict=False))


def tokenizer_metadata(tokenizer: SourceTokenizer) -> Metadata:
    """Raises InputError where llama.cpp would give other ids."""
    fields = {
        **_vocabulary_fields(tokenizer),
        **{f"{_ROLES[role]}_token_id": index for role, index in tokenizer.special_ids.items()},
        "add_bos_token": tokenizer.encoder.bos is not None,
        "add_eos_token": tokenizer.adds_eos,
        **_stop_fields(tokenizer),
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    named = {re.sub(r"\W", "_", name, flags=re.ASCII): t for name, t in tokenizer.chat_templates.items()}
    for name in sorted(named):
        metadata["tokenizer.chat_template" + ("" if name == "default" else f".{name}")] = str(named[name])
    if others := sorted(named.keys() - {"default"}):
        metadata["tokenizer.chat_templates"] = others
    return metadata


def _is_split_at_marks(tokenizer: SourceTokenizer) -> bool:
    """In build 9222, the patterns that tell case take no combining mark for part of a word."""
    steps = tokenizer.encoder.backend.pre_tokenizer
    return steps is not None and b"p{Lu}" in steps.__getstate__()


def tokenizer_warnings(tokenizer: SourceTokenizer) -> list[str]:
    added, warnings = tokenizer.loaded.added_tokens_decoder.values(), []
    if texts := [token.content for token in added if token.lstrip or token.rstrip or token.single_word][:5]:
        cause = "A GGUF cannot state lstrip, rstrip or single_word"
        warnings.append(f"{cause}, so ids may differ beside {', '.join(texts)}.")
    if _is_split_at_marks(tokenizer):
        cause = "llama.cpp build 9222 splits this tokenizer's words at combining marks"
        warnings.append(f"{cause}, so ids differ from the source's in scripts such as Devanagari and Thai.")
    return warnings


def tokenizer_probes(tokenizer: SourceTokenizer) -> tuple[str, ...]:
    """Ours, then the last ordinary token and the last added one, which a short vocabulary would lack."""
    backend = tokenizer.encoder.backend
    added = sorted(backend.get_added_tokens_decoder().keys() - {tokenizer.encoder.bos})
    last = backend.decode([backend.get_vocab_size(with_added_tokens=False) - 1]).strip()
    probes = [*TOKENIZER_PROBES, normalize("NFC", last)]
    if _is_split_at_marks(tokenizer):  # No file could mend that, and the plan warns of it.
        probes = ["".join(letter for letter in text if category(letter)[0] != "M") for text in probes]
    return (*probes, *(tokenizer.tokens[index] for index in added[-1:]))


def _backend(fields: Mapping[str, Any]) -> Tokenizer:
    from transformers.tokenization_utils_base import generate_merges

    vocabulary = {text: index for index, text in enumerate(fields["tokens"])}
    kinds = dict(zip(fields["tokens"], fields["token_type"], strict=True))
    whole = {text: kind != TokenType.USER_DEFINED for text, kind in kinds.items() if kind in _MATCHED_WHOLE}
    if fields["model"] == "llama":
        scores = dict(zip(fields["tokens"], fields["scores"], strict=True))
        merges = generate_merges(vocabulary, scores, skip_tokens=whole)
        backend = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
        prefix = [normalizers.Prepend("▁")] if fields.get("add_space_prefix", True) else []
        backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    elif fields["model"] == "gemma4":
        pairs = [tuple(merge.split(" ")) for merge in fields["merges"]]
        backend = Tokenizer(models.BPE(vocabulary, pairs, byte_fallback=True))
        backend.normalizer = normalizers.Replace(" ", "▁")
    else:
        backend = byte_level_tokenizer(fields, vocabulary)
    backend.add_tokens([AddedToken(text, special=flag, normalized=False) for text, flag in whole.items()])
    return backend


def tokenizer_of_gguf(metadata: Mapping[str, Any]) -> SourceTokenizer:
    fields = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    ids = {key.removesuffix("_token_id"): value for key, value in fields.items() if key.endswith("_token_id")}
    try:
        tokens, files = fields["tokens"], {"tokenizer.json": _backend(fields).to_str().encode()}
        settings = {f"{role}_token": tokens[ids[name]] for role, name in _ROLES.items() if name in ids}
        adds_bos = fields["model"] == "llama" or splitter_of(fields) in ("llama-bpe", "tekken")
        bos = ids["bos"] if fields.get("add_bos_token", adds_bos) or fields["model"] == "gemma4" else None
    except Exception as error:  # tokenizers raises nothing narrower.
        raise InputError(
            f"The GGUF's tokenizer is damaged or not supported ({type(error).__name__}: {error})."
        ) from None
    settings["chat_template"] = metadata.get("tokenizer.chat_template")
    files["tokenizer_config.json"] = json.dumps(settings).encode()
    stops = [ids.get("eot"), ids.get("eom"), *_stops_by_text(tokens)]
    files["config.json"] = json.dumps({"eos_token_id": stops}).encode()
    tokenizer = read_tokenizer(files, len(tokens))
    return replace(tokenizer, tokens=tokens, encoder=Encoder(tokenizer.encoder.file, bos))
