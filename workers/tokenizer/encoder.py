"""Text to token ids, with the library that the source's own file was made for."""

import re
from typing import Any

from cluster.documents import Value
from cluster.errors import InputError


class EncoderSettings(Value):
    is_json: bool  # tokenizer.json, or else a SentencePiece model.
    bos: int | None = None  # Set if every text begins with it.
    # A SentencePiece model knows nothing of these.
    control_tokens: dict[str, int]
    added_tokens: dict[str, int]


class Encoder:
    def __init__(self, file: bytes, settings: EncoderSettings) -> None:
        self.settings = settings
        self._library: Any
        try:
            if settings.is_json:
                from tokenizers import Tokenizer

                self._library = Tokenizer.from_buffer(file)
            else:
                from sentencepiece import SentencePieceProcessor

                self._library = SentencePieceProcessor(model_proto=file)
        except Exception as error:  # tokenizers raises nothing narrower.
            raise InputError(f"The tokenizer is damaged ({error}). Copy it again.") from None

    def wrapping(self) -> tuple[list[int], list[int]]:
        """The ids that tokenizer.json puts before and after every text."""
        if not self.settings.is_json:
            return [], []
        encoding = self._library.encode("a")
        own = [index for index, mask in enumerate(encoding.special_tokens_mask) if not mask]
        return (encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]) if own else ([], [])

    def encode(self, text: str, *, parse_special: bool) -> list[int]:
        """Begins with one BOS if the tokenizer adds it, even where the text has its own."""
        if self.settings.is_json:
            self._library.encode_special_tokens = not parse_special
            ids = self._library.encode(text, add_special_tokens=False).ids
        else:
            ids = self._encode_pieces(text, parse_special)
        bos = self.settings.bos
        return ids if bos is None or ids[:1] == [bos] else [bos, *ids]

    def _encode_pieces(self, text: str, parse_special: bool) -> list[int]:
        whole = self.settings.added_tokens | (self.settings.control_tokens if parse_special else {})
        pattern = "|".join(re.escape(token) for token in sorted(whole, key=len, reverse=True))
        parts = re.split(f"({pattern})", text) if whole else [text]
        return [
            token
            for part in parts
            for token in ([whole[part]] if part in whole else self._library.encode(part))
        ]
