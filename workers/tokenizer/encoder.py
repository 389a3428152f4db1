"""Text to token ids with the backend that transformers built, which spares a worker from importing it."""

from tokenizers import Tokenizer


class Encoder:
    def __init__(self, file: bytes, bos: int | None) -> None:
        """`file` is the serialized backend. `bos` is given if every text begins with it."""
        self.file, self.bos = file, bos
        self.backend = Tokenizer.from_buffer(file)

    def encode(self, text: str, *, parse_special: bool) -> list[int]:
        """Begins with one BOS if the tokenizer adds it, even where the text has its own."""
        self.backend.encode_special_tokens = not parse_special
        ids = self.backend.encode(text, add_special_tokens=False).ids
        return ids if self.bos is None or ids[:1] == [self.bos] else [self.bos, *ids]
