"""Rebuilds a tokenizer from what a GGUF header says of it."""

import json
from collections.abc import Mapping
from typing import Any

from gguf import TokenType

from workers.architectures import Unsupported
from workers.tokenizer import SourceTokenizer
from workers.tokenizer.encoder import Encoder, EncoderSettings
from workers.tokenizer.splitting import described_splitter

_ROLES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}


def _byte_level(fields: Mapping[str, Any], added: Mapping[str, int]) -> bytes:
    splitter = described_splitter(fields.get("pre", ""))
    if fields["model"] != "gpt2" or splitter is None:
        raise Unsupported(f"The GGUF's tokenizer ({fields['model']}, {fields.get('pre')}) is not supported.")
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    vocabulary = {text: index for index, text in enumerate(fields["tokens"])}
    described = {
        "added_tokens": [
            {
                "id": index,
                "content": text,
                "special": fields["token_type"][index] == TokenType.CONTROL,
                **flags,
            }
            for text, index in added.items()
        ],
        "pre_tokenizer": splitter[0],
        "model": {
            "type": "BPE",
            "vocab": vocabulary,
            "merges": fields["merges"],
            "ignore_merges": splitter[1],
        },
    }
    return json.dumps(described).encode()


def _sentencepiece(fields: Mapping[str, Any]) -> bytes:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec

    model = ModelProto()
    model.trainer_spec.model_type, model.trainer_spec.byte_fallback = TrainerSpec.BPE, True
    model.normalizer_spec.add_dummy_prefix = fields.get("add_space_prefix", True)
    model.normalizer_spec.remove_extra_whitespaces = False
    unknown = fields.get("unknown_token_id", 0)
    for index, piece in enumerate(zip(fields["tokens"], fields["scores"], fields["token_type"], strict=True)):
        model.pieces.add(
            piece=piece[0], score=piece[1], type=TokenType.UNKNOWN if index == unknown else piece[2]
        )
    return model.SerializeToString()


def _read(metadata: Mapping[str, Any]) -> SourceTokenizer:
    fields = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    tokens, is_json = fields["tokens"], fields["model"] != "llama"
    control, plain = (
        {tokens[index]: index for index, kind in enumerate(fields["token_type"]) if kind == wanted}
        for wanted in (TokenType.CONTROL, TokenType.USER_DEFINED)
    )
    file = _byte_level(fields, control | plain) if is_json else _sentencepiece(fields)
    adds_bos = fields.get("add_bos_token", not is_json or fields.get("pre") in ("llama-bpe", "tekken"))
    settings = EncoderSettings(
        is_json=is_json,
        bos=fields["bos_token_id"] if adds_bos else None,
        control_tokens={} if is_json else control,
        added_tokens={} if is_json else plain,
    )
    ids = {key.removesuffix("_token_id"): value for key, value in fields.items() if key.endswith("_token_id")}
    texts = {f"{name}_token": tokens[ids[role]] for role, name in _ROLES.items() if role in ids}
    stop_ids = tuple(ids[role] for role in ("eos", "eot", "eom") if role in ids)
    template = metadata.get("tokenizer.chat_template")
    return SourceTokenizer(Encoder(file, settings), file, tokens, texts, template, {}, [], stop_ids)


def tokenizer_of_gguf(metadata: Mapping[str, Any]) -> SourceTokenizer:
    try:
        return _read(metadata)
    except (KeyError, TypeError, IndexError, ValueError) as error:
        raise Unsupported(
            f"The GGUF's tokenizer is incomplete or damaged ({type(error).__name__}: {error})."
        ) from None
