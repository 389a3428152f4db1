"""A vocabulary in GGUF's terms, from the `tokenizers` backend that transformers built."""

import json
import re
from contextlib import suppress
from itertools import pairwise
from typing import Any

from gguf import GGUFValueType, TokenType

from cluster.errors import InputError
from workers.containers.gguf.header import Metadata, Typed
from workers.containers.gguf.splitting import llama_cpp_splitter, prepends_space
from workers.tokenizer import SourceTokenizer

_NEVER_MERGED = -1e9


def _token_type(text: str, model: dict[str, Any], is_special: dict[str, bool]) -> int:
    if model["byte_fallback"] and text == model["unk_token"]:
        return TokenType.UNKNOWN
    if model["byte_fallback"] and re.fullmatch(r"<0x[0-9A-F]{2}>", text):
        return TokenType.BYTE
    if text in is_special:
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


def vocabulary_fields(tokenizer: SourceTokenizer) -> Metadata:
    """Keys under `tokenizer.ggml.`."""
    described = json.loads(tokenizer.encoder.file)
    model = described["model"]
    if model["type"] != "BPE":
        raise InputError(f"A GGUF needs a BPE tokenizer, not {model['type']}. Make a safetensors variant.")
    is_special = {token["content"]: token["special"] for token in described["added_tokens"]}
    types = [_token_type(text, model, is_special) for text in tokenizer.tokens]
    listed: Metadata = {"tokens": tokenizer.tokens, "token_type": Typed(GGUFValueType.INT32, types)}
    if not model["byte_fallback"]:
        merges = [" ".join(pair) for pair in model["merges"]]
        return {"model": "gpt2", "pre": llama_cpp_splitter(described), "merges": merges, **listed}
    settings: Metadata = {"model": "llama", "pre": "default", "add_space_prefix": prepends_space(described)}
    return {**settings, **listed, "scores": Typed(GGUFValueType.FLOAT32, _scores(tokenizer, model["merges"]))}
