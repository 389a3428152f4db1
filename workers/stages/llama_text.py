"""Makes text for llama.cpp's programs, which take no tokens, and learns the windows that they cut it into."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from pydantic import Field

from cluster.blobs import Blob
from cluster.documents import Value
from cluster.errors import QuantfleetError
from cluster.outputs import Context, Output
from workers.data.windows import Windows
from workers.runtimes import llama_tools
from workers.runtimes.runtime import Runtime
from workers.stages.tokenize import CHARACTERS_PER_TOKEN, join_texts, share_windows, thin
from workers.stages.verify import InRuntime, on_disk


class Written(Value):
    text: str


class WriteInLlamaCpp(InRuntime):
    """A window for each opening, sampled from the source model."""

    stage = "calibrate"

    openings: tuple[str, ...]
    width: int
    seed: int
    spells_ends: bool  # Or else a line break stands for each end token.

    def make(self, context: Context) -> Written:
        with (
            on_disk(self.files, context) as folder,
            llama_tools.writing(
                self.installed(), folder / min(self.files), self.width, context.threads
            ) as server,
        ):
            write = partial(llama_tools.continue_text, server, spells_ends=self.spells_ends)
            windows = (
                write(each, self.width, self.seed + n * self.width) for n, each in enumerate(self.openings)
            )
            return Written(text="".join(windows))


class Run(Value):
    """A text for one run of a program, of which the first `count` windows are used."""

    text: str
    count: int


class CutText(Value):
    runs: tuple[Run, ...]
    windows: Windows


class _Passage(NamedTuple):
    """About a window's worth of a text."""

    text: str
    start: int
    end: int


class CutForLlamaCpp(Output):
    """Chooses passages as TokenizeText chooses windows, but by their characters."""

    stage = "calibrate"

    vocabulary: Blob
    version: str
    runtime: Runtime = Field(exclude=True)
    texts: tuple[Blob, ...]
    weights: tuple[float, ...]  # None weighs the texts by their lengths.
    parse_special: bool
    width: int
    count: int  # At most this many windows.
    most_in_a_run: int
    spread: bool

    def _passages(self, texts: Sequence[str], tokenize: Callable[[str], list[int]]) -> Iterator[_Passage]:
        enough = self.count * self.width * CHARACTERS_PER_TOKEN
        texts = texts if self.weights else [join_texts(texts)]
        texts = [thin(text, self.count, self.width) if self.spread else text[:enough] for text in texts]
        lengths = [len(tokenize(text)) / self.width for text in texts]  # In windows.
        quotas = share_windows(self.count, [max(round(each), 1) for each in lengths], self.weights or [1])
        for text, length, quota in zip(texts, lengths, quotas, strict=True):
            step = len(text) / max(length, 1)
            for number in range(quota):
                place = number * max(int(length), quota) // quota if self.spread else number
                yield _Passage(text, int(place * step), int((place + 1) * step))

    def make(self, context: Context) -> CutText:
        vocabulary, width = context.blobs.get(self.vocabulary), self.width
        tokenize = partial(llama_tools.tokenize, self.runtime, vocabulary, parse_special=self.parse_special)
        passages = list(self._passages([context.blobs.get(text).decode() for text in self.texts], tokenize))
        runs, windows = [], list[int]()
        for first in range(0, len(passages), self.most_in_a_run):
            own = passages[first : first + self.most_in_a_run]
            text = "".join(each.text[each.start : each.end] for each in own)
            # Passages may fall short in tokens, and what follows the last makes up for that.
            text += own[-1].text[own[-1].end :][: len(text)]
            tokens = tokenize(text)
            if count := min(len(own), len(tokens) // width):
                while len(tokens) <= (count + 1) * width:  # The programs want more text than they use.
                    tokens = tokenize(text := join_texts([text, text]))
                runs.append(Run(text=text, count=count))
                windows += tokens[: count * width]
        if not runs:
            raise QuantfleetError(f"The text does not fill a window of {width} tokens. Give a longer file.")
        return CutText(runs=tuple(runs), windows=Windows.of(np.reshape(windows, (-1, width))))
