"""Makes token windows from text files."""

import heapq
from collections.abc import Sequence

import numpy as np

from cluster.blobs import Blob
from cluster.documents import Value
from cluster.outputs import Context, Output
from workers.data.windows import Windows
from workers.tokenizer import Encoder

# No real text has longer tokens on average, so this much text for each token is always enough.
CHARACTERS_PER_TOKEN = 16
_TOKENIZED_WHOLE = 2**21  # Characters. Longer texts are thinned first: tokenizing takes much memory.


def join_texts(texts: Sequence[str]) -> str:
    return "\n\n".join(texts)


def thin(text: str, count: int, width: int) -> str:
    """Evenly spaced excerpts of a long text, enough for `count` windows."""
    length = width * CHARACTERS_PER_TOKEN
    if len(text) <= count * length:
        return text
    return join_texts([text[start : start + length] for start in np.arange(count) * len(text) // count])


def _encode(encoder: Encoder, text: str, parse_special: bool) -> np.ndarray:
    parts = [np.zeros(0, np.int32)]
    for start in range(0, len(text), _TOKENIZED_WHOLE):
        ids = encoder.encode(text[start : start + _TOKENIZED_WHOLE], parse_special=parse_special)
        parts.append(np.array(ids[1:] if start and encoder.bos is not None else ids, np.int32))
    return np.concatenate(parts)


def share_windows(count: int, available: Sequence[int], weights: Sequence[float]) -> list[int]:
    """Windows for each file by weight, as far as it has them, and at least one from each while they last."""
    taken = [0] * len(available)
    queue = [(0.0, index) for index, have in enumerate(available) if have]
    for _ in range(min(count, sum(available))):
        _, index = heapq.heappop(queue)
        taken[index] += 1
        if taken[index] < available[index]:
            heapq.heappush(queue, ((taken[index] + 0.5) / weights[index], index))
    return taken


class Text(Value):
    content: Blob
    parse_special: bool
    weight: float | None = None  # None weighs it by its length.


class TokenizeText(Output):
    """Cuts text as llama.cpp's tools do: one stream, a BOS over each window's first token, no remainder."""

    stage = "calibrate"

    texts: tuple[Text, ...]
    tokenizer: Blob
    bos: int | None  # Set if every text begins with it.
    width: int
    count: int  # At most this many windows.
    spread: bool  # Taken evenly from all the text, or else from its start.

    def make(self, context: Context) -> Windows:
        encoder = Encoder(context.blobs.get(self.tokenizer), self.bos)
        return self.cut(encoder, [context.blobs.get(t.content).decode() for t in self.texts])

    def cut(self, encoder: Encoder, texts: Sequence[str]) -> Windows:
        enough, sizes = self.count * self.width * CHARACTERS_PER_TOKEN, [len(text) for text in texts]
        weights = [text.weight for text in self.texts if text.weight]
        if not self.spread:
            texts = [text[:enough] for text in texts]
        elif sum(sizes) > max(_TOKENIZED_WHOLE, enough):
            counts = [self.count if weights else -(-self.count * size // sum(sizes)) for size in sizes]
            texts = [thin(text, count, self.width) for text, count in zip(texts, counts, strict=True)]
        streams = [_encode(encoder, text, t.parse_special) for text, t in zip(texts, self.texts, strict=True)]
        tokens = np.concatenate(streams)
        available = len(tokens) // self.width
        # A window belongs to the file that holds its middle.
        bounds = np.minimum((np.cumsum([0, *map(len, streams)]) + self.width // 2) // self.width, available)
        lengths = np.diff(bounds).tolist()
        quotas = share_windows(self.count, lengths, weights or [max(size, 1) for size in sizes])
        chosen = [
            first + (number * length // quota if self.spread else number)
            for first, length, quota in zip(bounds, lengths, quotas, strict=False)
            for number in range(quota)
        ]
        windows = tokens[: available * self.width].reshape(available, self.width)[chosen]
        if encoder.bos is not None:
            windows[windows[:, 1] != encoder.bos, 0] = encoder.bos
        return Windows.of(windows).model_copy(update={"by_text": tuple(quotas)})
