"""Lets llama.cpp run a GGUF that we cannot, and plans the text that it will read."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer, models

from cluster.errors import QuantfleetError
from cluster.sizes import format_size
from jobs.planner.corpus import Corpus, Purpose, corpus_of_files, corpus_size, prompt_texts
from jobs.planner.model import model_tokens
from jobs.planner.request import Inputs
from workers.containers.gguf.header import GgufHeader, Metadata, pack_header
from workers.data.prompts import CALIBRATION_PROMPTS, EVALUATION_PROMPTS
from workers.model.model import Model
from workers.model.network import Unsupported
from workers.runtimes.llama_cpp import find_llama_cpp
from workers.runtimes.llama_tools import PROGRAMS, logits_bytes, tokenize
from workers.runtimes.runtime import Runtime
from workers.stages.tokenize import CHARACTERS_PER_TOKEN
from workers.tokenizer import SourceTokenizer, read_tokenizer

_MANY_LOGITS = 10**10  # Bytes.


@dataclass(frozen=True)
class LlamaCppCorpus(Corpus):
    openings: tuple[str, ...] = ()  # In place of `prompts`.
    parse_special: bool = False


@dataclass(frozen=True)
class LlamaCpp:
    """It stands in for the model's tokenizer and forward pass."""

    runtime: Runtime
    model: Model
    header: GgufHeader

    @property
    def metadata(self) -> Metadata:
        """Without what describes the source's own files."""
        return {
            k: v for k, v in self.header.fields.items() if not k.startswith(("split.", "general.alignment"))
        }

    @cached_property
    def vocabulary(self) -> bytes:
        """A GGUF from which llama-tokenize can load that."""
        return pack_header(self.metadata, [])

    @property
    def tokens(self) -> list[str]:
        return model_tokens(self.model)

    @cached_property
    def _renderer(self) -> SourceTokenizer:
        """Good only for its chat template, which sees no more of a vocabulary than two tokens' texts."""
        metadata, settings = self.header.metadata, dict[str, Any]()
        for role in ("bos", "eos"):
            index = metadata.get(f"tokenizer.ggml.{role}_token_id", -1)
            settings[f"{role}_token"] = self.tokens[index] if index in range(len(self.tokens)) else "</s>"
        words = {word: index for index, word in enumerate(dict.fromkeys([*settings.values(), *"abc"]))}
        settings["chat_template"] = metadata.get("tokenizer.chat_template")
        files = {
            "tokenizer.json": Tokenizer(models.WordLevel(words, unk_token="a")).to_str().encode(),
            "tokenizer_config.json": json.dumps(settings).encode(),
        }
        return read_tokenizer(files, len(words))

    def _warnings(self, corpus: Corpus) -> list[str]:
        size, said = corpus.count * logits_bytes(len(self.tokens), corpus.width), []
        if any(corpus.has_chats):
            said.append(f"llama-perplexity reads the special tokens in {corpus.file_names} as plain text.")
        if size > _MANY_LOGITS:
            said.append(
                f"The source's logits take {format_size(size)} of the store. Fewer --eval-tokens take less."
            )
        return said

    def plan_corpus(
        self, inputs: Inputs, purpose: Purpose, paths: Sequence[str], weights: Sequence[float] = ()
    ) -> Corpus:
        context = self.header.metadata.get(f"{self.model.model_type}.context_length") or 2**20
        width, count = corpus_size(inputs, purpose, context)
        is_calibration = purpose == "calibration"  # Only llama-imatrix can read special tokens.

        def count_tokens(text: str, wanted: int, parse_special: bool) -> int:
            enough, special = text[: wanted * CHARACTERS_PER_TOKEN], parse_special and is_calibration
            return len(tokenize(self.runtime, self.vocabulary, enough, parse_special=special))

        if paths:
            read = corpus_of_files(
                inputs, purpose, paths, weights, width, lambda: self._renderer, count_tokens
            )
            special = is_calibration and (inputs.request.recipe.parse_special or any(read.has_chats))
            corpus = LlamaCppCorpus(**vars(read), parse_special=special)
        else:
            has_template = is_calibration and "tokenizer.chat_template" in self.header.fields
            prompts = CALIBRATION_PROMPTS if is_calibration else EVALUATION_PROMPTS
            texts = prompt_texts(self._renderer if has_template else None, prompts)
            # One more than is used, since a text may have fewer tokens than it was written in.
            openings = tuple(texts[number % len(texts)] for number in range(count + 1))
            corpus = LlamaCppCorpus(purpose, width, count, openings=openings, parse_special=is_calibration)
        return (
            corpus
            if is_calibration
            else replace(corpus, warnings=(*corpus.warnings, *self._warnings(corpus)))
        )


def _find(model: Model, header: GgufHeader) -> LlamaCpp | str:
    if not (runtime := find_llama_cpp()):
        return "llama.cpp might run it, and is not on PATH or in QUANTFLEET_LLAMA_CPP."
    if absent := [name for name in PROGRAMS if not shutil.which(runtime.program.with_name(name))]:
        return f"llama.cpp might run it, but there is no {absent[0]} beside llama-server."
    found = LlamaCpp(runtime, model, header)
    try:
        tokenize(runtime, found.vocabulary, "a", parse_special=False)
    except QuantfleetError as error:
        return f"Nor does llama.cpp {runtime.version} load it ({error})."
    return found


def with_llama_cpp(model: Model) -> tuple[Model, LlamaCpp | None]:
    """Where llama.cpp cannot stand in either, the model then says that too."""
    if model.can_run or not model.header:
        return model, None
    if isinstance(found := _find(model, model.header), str):
        return replace(model, runnable=Unsupported(f"{model.runnable} {found}")), None
    return model, found
