"""A source's tokenizer, as transformers makes it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenizers import Tokenizer

from cluster.errors import InputError
from workers.data.text import parse_json_object
from workers.tokenizer.chat import Chat, Message, render
from workers.tokenizer.loading import load_tokenizer

Files = Mapping[str, bytes]  # A model's small files, by name.
MAX_VOCABULARY = 2**22


class Encoder:
    """Text to token ids with the backend that transformers built, which spares a worker from importing it."""

    def __init__(self, file: bytes, bos: int | None, backend: Any = None) -> None:
        """`file` is the serialized backend, which is loaded unless it is given. `bos` begins every text."""
        self.file, self.bos = file, bos
        self.backend = backend or Tokenizer.from_buffer(file)

    def encode(self, text: str, *, parse_special: bool) -> list[int]:
        """Begins with one BOS if the tokenizer adds it, even where the text has its own."""
        self.backend.encode_special_tokens = not parse_special
        try:
            ids = self.backend.encode(text, add_special_tokens=False).ids
        except Exception as error:  # tokenizers raises nothing narrower.
            raise InputError(f"The tokenizer cannot encode text ({error}). Use the model's own.") from None
        return ids if self.bos is None or ids[:1] == [self.bos] else [self.bos, *ids]


@dataclass(frozen=True)
class SourceTokenizer:
    loaded: Any  # transformers' tokenizer.
    encoder: Encoder
    tokens: list[str]  # One for each embedding.
    special_ids: dict[str, int]  # By role: bos and eos, and unk and pad if it has them.
    stop_ids: tuple[int, ...]  # eos comes first.
    adds_eos: bool
    sentencepiece: bytes  # tokenizer.model, if there is one. transformers may not have used it.
    _prompts: dict[str, list[str]] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def chat_templates(self) -> dict[str, str]:
        found = self.loaded.chat_template or {}
        return found if isinstance(found, dict) else {"default": found}

    @property
    def chat_template(self) -> str | None:
        return self.chat_templates.get("default")

    def encode(self, text: str, *, parse_special: bool) -> list[int]:
        return self.encoder.encode(text, parse_special=parse_special)

    def render_chats(self, chats: Sequence[Chat]) -> Iterator[str]:
        """Raises ValueError with what the template raised."""
        return render(self.loaded, chats)

    def render_prompts(self, chats: Sequence[Sequence[Message]], **switches: bool) -> list[str]:
        """The prompts after which the assistant speaks. Every variant asks for the same ones."""
        asked = [Chat(messages, {"add_generation_prompt": True, **switches}) for messages in chats]
        try:
            if repr(asked) not in self._prompts:
                self._prompts[repr(asked)] = list(self.render_chats(asked))
            return self._prompts[repr(asked)]
        except ValueError as error:
            raise InputError(
                f"The model's chat template fails on a plain chat ({error}). "
                "Correct it, or pass --calibration and --eval-text files."
            ) from None


def _document(files: Files, name: str) -> dict[str, Any]:
    return parse_json_object(files.get(name, b"{}"), name)


def _valid_ids(value: Any, vocab_size: int) -> list[int]:
    listed = value if isinstance(value, list) else [value]
    return [index for index in listed if type(index) is int and 0 <= index < vocab_size]


def _tokens(loaded: Any, vocab_size: int) -> list[str]:
    texts = {index: text for text, index in sorted(loaded.get_vocab().items())}
    # A model runs without an embedding for, say, a padding token that its tokenizer's class adds.
    optional = set(loaded.special_tokens_map.values()) - {loaded.eos_token}
    needed = 1 + max(index for index, text in texts.items() if text not in optional)
    if not needed <= vocab_size <= MAX_VOCABULARY:
        raise InputError(
            f"The tokenizer has {needed:,} tokens and the model {vocab_size:,} embeddings (the limit is "
            f"{MAX_VOCABULARY:,}). Use the model's own tokenizer, or resize its embeddings."
        )
    return [texts.get(index, f"[PAD{index}]") for index in range(vocab_size)]


def _special_ids(loaded: Any, files: Files, config: dict[str, Any], size: int) -> dict[str, int]:
    """The tokenizer outranks config.json, which is often stale."""
    named = _document(files, "special_tokens_map.json") | _document(files, "tokenizer_config.json")
    found: dict[str, int] = {}
    for role in ("bos", "eos", "unk", "pad"):
        key = f"{role}_token_id"
        ids = _valid_ids(getattr(loaded, key), size) or _valid_ids(config.get(key), size)
        # Some classes give eos as the unknown token too, though the model has none.
        if ids and (role != "unk" or "unk_token" in named or ids[0] != found.get("eos")):
            found[role] = ids[0]
    if "eos" not in found:
        raise InputError("The model names no end-of-text token. Set eos_token in tokenizer_config.json.")
    return found | {"bos": found.get("bos", found["eos"])}


def _encoder(backend: Any, vocab_size: int, bos: int | None) -> Encoder:
    """Without the tokens that have no embedding."""
    if backend.get_vocab_size() <= vocab_size:
        return Encoder(backend.to_str().encode(), bos, backend)
    described = json.loads(backend.to_str())
    described["added_tokens"] = [token for token in described["added_tokens"] if token["id"] < vocab_size]
    return Encoder(json.dumps(described).encode(), bos)


def read_tokenizer(files: Files, vocab_size: int) -> SourceTokenizer:
    config, generation = _document(files, "config.json"), _document(files, "generation_config.json")
    if isinstance(config.get("text_config"), dict):  # As in transformers, the outer ids come first.
        config = config["text_config"] | {key: value for key, value in config.items() if value is not None}
    loaded = load_tokenizer(files)
    loaded.chat_template = loaded.chat_template or _document(files, "chat_template.json").get("chat_template")
    tokens, ids = _tokens(loaded, vocab_size), _special_ids(loaded, files, config, vocab_size)
    stops = _valid_ids((generation or config).get("eos_token_id"), vocab_size)

    # Truncation and padding are settings for training, which some models were saved with.
    backend = loaded.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    sample = backend.encode(loaded.eos_token or "a")
    is_added = sample.special_tokens_mask or [False]
    bos = sample.ids[0] if is_added[0] else None
    return SourceTokenizer(
        loaded=loaded,
        encoder=_encoder(backend, vocab_size, bos),
        tokens=tokens,
        special_ids=ids if bos is None else ids | {"bos": bos},
        stop_ids=tuple(dict.fromkeys([ids["eos"], *stops])),
        adds_eos=bool(is_added[-1]),
        sentencepiece=files.get("tokenizer.model", b""),
    )
