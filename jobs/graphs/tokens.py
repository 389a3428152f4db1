"""The calibrate stage of a graph: from a planned corpus to shards of tokens."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from cluster.blobs import Blob
from cluster.documents import DamagedDocument, Document, fingerprint
from cluster.graph import Task
from jobs.graphs import needs
from jobs.graphs.draft import Draft
from jobs.planner.corpus import Corpus
from jobs.planner.model import model_tokens
from workers.data.windows import Windows
from workers.model.specs import Part
from workers.stages.tokenize import Text, TokenizeText
from workers.stages.write_text import WriteText

CORPORA = "corpora"
_WINDOWS_WRITTEN_TOGETHER = 16


class KeptCorpus(Document):
    """Evaluation text that a model wrote, kept so that later releases of the same name compare."""

    windows: Windows
    text: str = ""  # Where llama.cpp runs the model, since its programs take no tokens.


@dataclass(frozen=True)
class Tokens:
    corpus: Corpus
    shards: list[Blob]
    windows: Windows | None  # None while the draft waits for them.
    written: str = ""  # By the model, in llama.cpp.

    @property
    def label(self) -> str:
        return f"text {fingerprint([shard.sha256 for shard in self.shards])[:8]}"


def kept_corpus_key(draft: Draft, corpus: Corpus) -> str:
    """Token ids mean something only under one vocabulary."""
    sizes, writer = (
        (corpus.width, corpus.count, draft.recipe.seed),
        ["llama.cpp"] * bool(draft.plan.llama_cpp),
    )
    identity = fingerprint([model_tokens(draft.model), *sizes, *writer])
    return f"{CORPORA}/{draft.inputs.request.name}/{identity}.json"


def _tokenized(draft: Draft, corpus: Corpus) -> Windows | None:
    encoder = draft.model.tokenizer.encoder
    weights = corpus.weights or (None,) * len(corpus.texts)
    output = TokenizeText(
        texts=tuple(
            Text(
                content=draft.graph.give(text),
                parse_special=draft.recipe.parse_special or chats,
                weight=weight,
            )
            for text, chats, weight in zip(corpus.texts, corpus.has_chats, weights, strict=True)
        ),
        tokenizer=draft.graph.give(encoder.file),
        bos=encoder.bos,
        width=corpus.width,
        count=corpus.count,
        spread=corpus.purpose == "calibration",
    )
    label = f"{corpus.purpose} text {corpus.file_names}"
    return draft.result(
        draft.graph.add(output, Task("calibrate", label, needs.TOKENIZING)), Windows, stands_alone=True
    )


def _written(draft: Draft, corpus: Corpus) -> Windows | None:
    parts = []
    for start in range(0, corpus.count, _WINDOWS_WRITTEN_TOGETHER):
        prompts = corpus.prompts[start : start + _WINDOWS_WRITTEN_TOGETHER]
        output = WriteText(
            network=draft.model.network,
            weights=draft.source_weights(
                spec for spec in draft.model.tensors if spec.part != Part.PREDICTION
            ),
            prompts=prompts,
            width=corpus.width,
            seed=int(fingerprint([draft.recipe.seed, corpus.purpose, start])[:12], 16),
            device=draft.device,
        )
        required = needs.writing_text(draft.model, len(prompts), corpus.width, draft.device)
        ref = draft.graph.add(
            output, Task("calibrate", f"{corpus.purpose} text from window {start}", required)
        )
        parts.append(draft.result(ref, Windows))
    return Windows.join([part for part in parts if part]) if all(parts) else None


def kept_corpus(draft: Draft, corpus: Corpus) -> KeptCorpus | None:
    """A damaged one is written again, as the model now writes it."""
    with suppress(DamagedDocument):
        return draft.cache.store.load(kept_corpus_key(draft, corpus), KeptCorpus)
    return None


def add_tokens(draft: Draft, corpus: Corpus) -> Tokens:
    if corpus.files:
        windows = _tokenized(draft, corpus)
    elif corpus.purpose == "evaluation" and (kept := kept_corpus(draft, corpus)):
        windows = kept.windows
    else:
        windows = _written(draft, corpus)
    return _sharded(draft, corpus, windows)


def _sharded(draft: Draft, corpus: Corpus, windows: Windows | None) -> Tokens:
    each = draft.recipe.shard_windows
    if windows is None:
        identity = repr(corpus)
        shards = [
            draft.graph.stand_in(f"{start} {identity}", 4 * min(each, corpus.count - start) * corpus.width)
            for start in range(0, corpus.count, each)
        ]
        return Tokens(corpus, shards, None)
    return Tokens(corpus, [draft.graph.give(shard) for shard in windows.shards(each)], windows)


def some_windows(draft: Draft, tokens: Tokens, choose: Callable[[int], Sequence[int]]) -> Tokens:
    """`choose` is given the number of windows."""
    array = tokens.windows.array() if tokens.windows else None
    numbers = list(choose(tokens.corpus.count if array is None else len(array)))
    windows = None if array is None else Windows.of(array[numbers])
    return _sharded(draft, replace(tokens.corpus, count=len(numbers)), windows)


def given_tokens(draft: Draft, rows: Sequence[Sequence[int]]) -> Tokens:
    """Short rows are padded at their ends, which changes nothing before."""
    width = max(map(len, rows))
    windows = Windows.of(np.array([[*row, *[0] * (width - len(row))] for row in rows]))
    return Tokens(
        Corpus("evaluation", width, len(rows)), [draft.graph.give(*windows.shards(len(rows)))], windows
    )


def keep_written_text(draft: Draft, tokens: Tokens) -> None:
    if tokens.windows and not tokens.corpus.files:
        kept = KeptCorpus(windows=tokens.windows, text=tokens.written)
        draft.cache.store.create(kept_corpus_key(draft, tokens.corpus), kept)
