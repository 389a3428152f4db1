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
    if len(text) <= count * length:
        return text
    return join_texts([text[start : start + length] for start in np.arange(count) * len(text) // count])


def _encode(encoder: Encoder, text: str, parse_special: bool) -> np.ndarray:
    parts = [np.zeros(0, np.int32)]
    for start in range(0, len(text), _TOKENIZED_WHOLE):
        ids = encoder.encode(text[start : start + _TOKENIZED_WHOLE], parse_special=parse_special)
        parts.append(np.array(ids[1:] if start and encoder.settings.bos is not None else ids, np.int32))
    return np.concatenate(parts)


def _spread(count: int, starts: Sequence[int], available: int) -> np.ndarray:
    """Window numbers in proportion to each file's length, but at least one from each while they last."""
    firsts = np.unique(np.minimum(starts, available - 1))[:count]
    lengths = np.diff([*firsts, available])
    spare = (lengths - 1).cumsum() * (count - len(firsts)) // max(available - len(firsts), 1)
    quotas = 1 + np.diff([0, *spare])
    return np.concatenate(
        [first + np.arange(n) * length // n for first, length, n in zip(firsts, lengths, quotas, strict=True)]
    )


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
            texts = [context.blobs.get(text).decode() for text in output.texts]
            yield output, Windows.of(output.cut(encoder, texts))

    def cut(self, encoder: Encoder, texts: Sequence[str]) -> np.ndarray:
        enough, total = self.count * self.width * CHARACTERS_PER_TOKEN, sum(map(len, texts))
        if not self.spread:
            texts = [join_texts(texts)[:enough]]
        elif total > max(_TOKENIZED_WHOLE, enough):
            texts = [_thin(text, -(-self.count * len(text) // total), self.width) for text in texts]
        streams = [_encode(encoder, text, self.parse_special) for text in texts]
        tokens = np.concatenate(streams)
        available = len(tokens) // self.width
        count = min(self.count, available)
        starts = -(-np.cumsum([0, *map(len, streams[:-1])]) // self.width)
        chosen = _spread(count, starts.tolist(), available) if self.spread else np.arange(count)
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
