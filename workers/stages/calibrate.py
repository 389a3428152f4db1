"""Makes token windows, from text files or by letting the source model write."""

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
from pydantic import SerializeAsAny

from cluster.blobs import Blob
from cluster.outputs import Context, Output
from workers.architectures.base import Architecture
from workers.data.windows import Windows
from workers.tokenizer.encoder import Encoder, EncoderSettings
from workers.weights import SourceWeights, WeightReader

# No real text has longer tokens on average, so this much text for each token is always enough.
CHARACTERS_PER_TOKEN = 16
_TOKENIZED_WHOLE = 2**21  # Characters. Longer texts are thinned first: tokenizing takes much memory.


def join_texts(texts: Sequence[str]) -> str:
    return "\n\n".join(texts)


def _thin(text: str, count: int, width: int) -> str:
    """Evenly spaced excerpts of a long text, enough for `count` windows."""
    length = width * CHARACTERS_PER_TOKEN
    if len(text) <= max(_TOKENIZED_WHOLE, count * length):
        return text
    return join_texts([text[start : start + length] for start in np.arange(count) * len(text) // count])


def _encode(encoder: Encoder, text: str, parse_special: bool) -> np.ndarray:
    parts = []
    for start in range(0, len(text), _TOKENIZED_WHOLE):
        ids = encoder.encode(text[start : start + _TOKENIZED_WHOLE], parse_special=parse_special)
        parts.append(np.array(ids[1:] if start and encoder.settings.bos is not None else ids, np.int32))
    return np.concatenate(parts)


class TokenizeText(Output):
    """Cuts text as llama.cpp's tools do: one stream, a BOS over each window's first token, no remainder."""

    stage = "calibrate"

    texts: tuple[Blob, ...]
    tokenizer: Blob
    encoding: EncoderSettings
    parse_special: bool
    width: int
    count: int  # At most this many windows.
    spread: bool  # Taken evenly from all the text, or else from its start.

    @classmethod
    def build(cls, batch: Sequence[Self], context: Context) -> Iterator[tuple[Self, Windows]]:
        for output in batch:
            encoder = Encoder(context.blobs.get(output.tokenizer), output.encoding)
            text = join_texts([context.blobs.get(text).decode() for text in output.texts])
            yield output, Windows.of(output.cut(encoder, text))

    def cut(self, encoder: Encoder, text: str) -> np.ndarray:
        if self.spread:
            text = _thin(text, self.count, self.width)
        else:
            text = text[: self.count * self.width * CHARACTERS_PER_TOKEN]
        tokens = _encode(encoder, text, self.parse_special)
        available = len(tokens) // self.width
        count = min(self.count, available)
        chosen = np.arange(count) * available // count if self.spread else np.arange(count)
        windows = tokens[: available * self.width].reshape(available, self.width)[chosen]
        if (bos := self.encoding.bos) is not None:
            windows[windows[:, 1] != bos, 0] = bos
        return windows


class WriteText(Output):
    """One window for each prompt, sampled from the source model."""

    stage = "calibrate"

    architecture: SerializeAsAny[Architecture]
    weights: SourceWeights
    prompts: tuple[tuple[int, ...], ...]
    width: int
    seed: int
    device: str

    @classmethod
    def build(cls, batch: Sequence[Self], context: Context) -> Iterator[tuple[Self, Windows]]:
        from workers.devices import assigned_devices
        from workers.sampling import continue_prompts, load_whole_model

        for output in batch:
            with assigned_devices(context) as devices:
                model = load_whole_model(output.architecture, WeightReader(output.weights, context), devices)
                tokens = continue_prompts(model, output.prompts, output.width, output.seed)
                del model
            yield output, Windows.of(tokens)
