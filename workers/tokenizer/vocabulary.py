"""A vocabulary in GGUF's terms, from tokenizer.json or a SentencePiece model."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gguf import TokenType

from cluster.errors import InputError
from workers.containers.gguf.header import Metadata
from workers.tokenizer.splitting import llama_cpp_splitter, prepends_space

MAX_VOCABULARY = 2**22
_NEVER_MERGED = -1e9
_MATCHING_FLAGS = ("lstrip", "rstrip", "single_word")


class AddedToken(NamedTuple):
    id: int
    text: str
    is_special: bool
    has_matching_flags: bool  # GGUF cannot state them.


@dataclass
class Vocabulary:
    settings: Metadata  # Keys under `tokenizer.ggml.`.
    tokens: list[str]
    types: list[int]
    scores: list[float] = field(default_factory=list)  # SentencePiece only.
    default_ids: dict[str, int] = field(default_factory=dict)

    def finish(self, added: list[AddedToken], size: int) -> None:
        """Lay the added tokens over the rest, and pad to the number of embeddings."""
        needed = max([len(self.tokens), *(token.id + 1 for token in added)])
        if not needed <= size <= MAX_VOCABULARY:
            raise InputError(
                f"The tokenizer has {needed:,} tokens and the model {size:,} embeddings (the limit is "
                f"{MAX_VOCABULARY:,}). Use the model's own tokenizer, or resize its embeddings."
            )
        extra = size - len(self.tokens)
        self.tokens += [f"[PAD{index}]" for index in range(len(self.tokens), size)]
        self.types += [TokenType.UNUSED] * extra
        self.scores += [_NEVER_MERGED] * extra if self.scores else []
        for token in added:
            is_control = token.is_special or re.fullmatch(r"<\|.*\|>", token.text)
            self.tokens[token.id] = token.text
            if self.types[token.id] != TokenType.UNKNOWN:
                self.types[token.id] = TokenType.CONTROL if is_control else TokenType.USER_DEFINED


def added_tokens(documents: Mapping[str, dict[str, Any]]) -> list[AddedToken]:
    listed = documents["tokenizer_config.json"].get("added_tokens_decoder") or {}
    tokens = {index: {"content": text} for text, index in documents["added_tokens.json"].items()}
    tokens |= {int(index): token for index, token in listed.items()}
    tokens |= {token["id"]: token for token in documents["tokenizer.json"].get("added_tokens") or []}
    for index, token in tokens.items():
        if index < 0 or not isinstance(token["content"], str):
            raise ValueError(f"added token {index} is not valid")
    return [
        AddedToken(index, token["content"], bool(token.get("special")), any(map(token.get, _MATCHING_FLAGS)))
        for index, token in tokens.items()
    ]


def from_sentencepiece(data: bytes) -> Vocabulary:
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec

    model = ModelProto()
    try:
        model.ParseFromString(data)
    except DecodeError:
        raise ValueError("tokenizer.model is not a SentencePiece model") from None
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    rewrites_text = normalizer.precompiled_charsmap or normalizer.remove_extra_whitespaces
    if trainer.model_type != TrainerSpec.BPE or not trainer.byte_fallback or rewrites_text:
        raise InputError(
            "tokenizer.model is not supported: llama.cpp gives the same ids only for SentencePiece BPE "
            "with byte fallback and no normalization, as Llama 2 has."
        )
    return Vocabulary(
        settings={"model": "llama", "pre": "default", "add_space_prefix": normalizer.add_dummy_prefix},
        tokens=[piece.piece for piece in model.pieces],
        types=[piece.type for piece in model.pieces],  # GGUF took over SentencePiece's numbers.
        scores=[piece.score for piece in model.pieces],
        default_ids={"bos": trainer.bos_id, "eos": trainer.eos_id, "unk": trainer.unk_id},
    )


def from_tokenizer_json(described: dict[str, Any], for_gguf: bool) -> Vocabulary:
    """Only a GGUF needs splitting rules that llama.cpp has."""
    model = described["model"]
    if model.get("type", "BPE") != "BPE" or "merges" not in model:
        raise InputError(f"The tokenizer is of type {model.get('type')}. Only BPE is supported.")
    texts = {index: text for text, index in model["vocab"].items()}
    if not 0 <= min(texts) <= max(texts) < MAX_VOCABULARY:
        raise ValueError("token ids are out of range")
    tokens = [texts.get(index, f"[PAD{index}]") for index in range(max(texts) + 1)]
    types: list[int] = [
        TokenType.NORMAL if index in texts else TokenType.UNUSED for index in range(len(tokens))
    ]
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    if not for_gguf:
        return Vocabulary({}, tokens, types)
    if not model.get("byte_fallback"):
        return Vocabulary(
            {"model": "gpt2", "pre": llama_cpp_splitter(described), "merges": merges}, tokens, types
        )

    # A SentencePiece model in another form. llama.cpp merges by score, so scores must follow the ranks.
    ranks = {merge.replace(" ", "", 1): rank for rank, merge in reversed(list(enumerate(merges)))}
    scores = [-float(ranks[text]) if text in ranks else _NEVER_MERGED for text in tokens]
    for index, text in enumerate(tokens):
        if re.fullmatch(r"<0x[0-9A-F]{2}>", text):
            types[index] = TokenType.BYTE
        elif text == model.get("unk_token"):
            types[index] = TokenType.UNKNOWN
    settings: Metadata = {"model": "llama", "pre": "default", "add_space_prefix": prepends_space(described)}
    return Vocabulary(settings, tokens, types, scores)
