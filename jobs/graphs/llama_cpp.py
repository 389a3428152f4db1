"""The calibrate, collect and evaluate stages of a graph, for a GGUF that only llama.cpp runs."""

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cluster.blobs import Blob
from cluster.documents import fingerprint
from cluster.graph import Task
from cluster.outputs import Ref
from jobs.graphs import needs
from jobs.graphs.draft import Draft
from jobs.graphs.exports import Exported
from jobs.graphs.ingest import add_attachment
from jobs.graphs.passes import Statistics
from jobs.graphs.tokens import Tokens, kept_corpus
from jobs.graphs.units import QuantizeTasks
from jobs.planner.corpus import Corpus
from jobs.planner.llama_cpp import LlamaCpp, LlamaCppCorpus
from workers.containers.gguf.container import Gguf
from workers.containers.gguf.header import pack_header
from workers.model.specs import Role
from workers.runtimes.llama_tools import logits_bytes
from workers.stages.llama_evaluate import CompareLogits, PoolQualities, SaveLogits
from workers.stages.llama_imatrix import CollectInLlamaCpp, MergeImatrices, SumsOfImatrix
from workers.stages.llama_text import CutForLlamaCpp, CutText, WriteInLlamaCpp, Written
from workers.stages.rejoin import Rejoin
from workers.tensors import StoredTensor, TensorFile

LOGITS_IN_A_RUN = 2**31  # Bytes. The default evaluation of the largest vocabularies is then one run.
_WINDOWS_WRITTEN_TOGETHER = 9
_RANGE_BLOCKS = 8


@dataclass(frozen=True)
class Texts(Tokens):
    """Each shard is the text of one run."""

    counts: tuple[int, ...] = ()  # Of the windows that are used of each.


class InLlamaCpp:
    """Every task that runs a model puts the whole of its file on the node's disk."""

    def __init__(self, draft: Draft, llama_cpp: LlamaCpp, ingested: Sequence[TensorFile]) -> None:
        self._draft, self._llama_cpp, self._ingested = draft, llama_cpp, ingested
        self._size = sum(file.size for file in ingested)
        self._runtime: dict[str, Any] = {"runtime": llama_cpp.runtime, "version": llama_cpp.runtime.version}
        self._imatrices: list[Ref] = []  # An ImatrixFiles for each calibration.
        self._candidate: dict[str, tuple[dict[str, Ref], int]] = {}  # Its files and their size.

    @cached_property
    def _source_files(self) -> dict[str, Ref]:
        """One file, with the source's own types, and without the tensors that were dropped."""
        model, graph, tensors = self._draft.model, self._draft.graph, {}
        stored = {name: tensor for file in self._ingested for name, tensor in file.tensors.items()}
        for entry in (entry for file in model.source.weights for entry in file.tensors):
            parts = [stored[part.name] for part in model.cuts.get(entry.name, [entry]) if part.name in stored]
            if pieces := tuple(piece for part in parts for piece in part.pieces):
                tensors[entry.name] = StoredTensor(type=entry.type, shape=entry.shape, pieces=pieces)
        table = [(name, tensor.type, tensor.shape) for name, tensor in tensors.items()]
        output = Rejoin(header=graph.give(pack_header(self._llama_cpp.metadata, table)), tensors=tensors)
        return {"source.gguf": graph.add(output, Task("ingest", "the source as one file", needs.SMALL))}

    def _on_source(self) -> dict[str, Any]:
        return self._runtime | {"files": self._source_files}

    def _logits_bytes(self, corpus: Corpus) -> int:
        return logits_bytes(len(self._llama_cpp.tokens), corpus.width)

    def _task(self, stage: str, label: str, corpus: Corpus, size: int, logits: int = 0) -> Task:
        model, vocabulary = self._draft.model, len(self._llama_cpp.tokens)
        return Task(stage, label, needs.passing_in_llama_cpp(model, size, vocabulary, corpus.width, logits))

    def _written(self, corpus: LlamaCppCorpus) -> str | None:
        draft, parts = self._draft, []
        if corpus.purpose == "evaluation" and (kept := kept_corpus(draft, corpus)):
            return kept.text
        for start in range(0, len(corpus.openings), _WINDOWS_WRITTEN_TOGETHER):
            output = WriteInLlamaCpp(
                **self._on_source(),
                openings=corpus.openings[start : start + _WINDOWS_WRITTEN_TOGETHER],
                width=corpus.width,
                seed=int(fingerprint([draft.recipe.seed, corpus.purpose, start])[:7], 16),
                spells_ends=corpus.parse_special,
            )
            task = self._task("calibrate", f"{corpus.purpose} text from window {start}", corpus, self._size)
            parts.append(draft.result(draft.graph.add(output, task), Written))
        return "".join(part.text for part in parts if part) if all(parts) else None

    def add_tokens(self, corpus: Corpus) -> Texts:
        assert isinstance(corpus, LlamaCppCorpus)
        draft, graph, is_calibration = self._draft, self._draft.graph, corpus.purpose == "calibration"
        most = corpus.count if is_calibration else max(LOGITS_IN_A_RUN // self._logits_bytes(corpus), 1)
        written, cut = "" if corpus.files else self._written(corpus), None
        if written is not None:
            output = CutForLlamaCpp(
                **self._runtime,
                vocabulary=graph.give(self._llama_cpp.vocabulary),
                texts=tuple(map(graph.give, corpus.texts or [written.encode()])),
                weights=corpus.weights,
                parse_special=corpus.parse_special,
                width=corpus.width,
                count=corpus.count,
                most_in_a_run=most,
                spread=is_calibration and bool(corpus.files),
            )
            task = Task("calibrate", f"{corpus.purpose} text {corpus.file_names}".strip(), needs.TOKENIZING)
            cut = draft.result(graph.add(output, task), CutText, stands_alone=True)
        if cut:
            shards = [graph.give(run.text.encode()) for run in cut.runs]
            return Texts(corpus, shards, cut.windows, written or "", tuple(run.count for run in cut.runs))
        counts = tuple(min(most, corpus.count - start) for start in range(0, corpus.count, most))
        shards = [
            graph.stand_in(f"{n} {corpus!r}", 8 * count * corpus.width) for n, count in enumerate(counts)
        ]
        return Texts(corpus, shards, None, counts=counts)

    def add_statistics(self, texts: Tokens) -> Statistics:
        corpus, graph, each = texts.corpus, self._draft.graph, self._draft.recipe.shard_windows
        assert isinstance(texts, Texts) and isinstance(corpus, LlamaCppCorpus)
        (text,), (count,), shards = texts.shards, texts.counts, []
        reading = self._on_source() | {
            "text": text,
            "parse_special": corpus.parse_special,
            "width": corpus.width,
        }
        for number, first in enumerate(range(0, count, each), 1):
            task = self._task(
                "collect", f"llama-imatrix, shard {number} of {texts.label}", corpus, self._size
            )
            shards.append(
                graph.add(CollectInLlamaCpp(**reading, first=first, count=min(each, count - first)), task)
            )
        datasets = tuple(file.name for file in corpus.files) or ("model-written",)
        required = needs.merging_imatrices(self._draft.model)
        merge = MergeImatrices(shards=tuple(shards), width=corpus.width, count=count, datasets=datasets)
        self._imatrices.append(graph.add(merge, Task("collect", f"imatrix of {texts.label}", required)))
        blocks = 1 + max(spec.block or 0 for spec in self._draft.model.tensors)
        ranges = [
            range(start, min(start + _RANGE_BLOCKS, blocks)) for start in range(0, blocks, _RANGE_BLOCKS)
        ]
        statistics = Statistics(graph, (), ranges, [], [], 1, False)
        stacks: list[dict[str, tuple[str, ...]]] = [{} for _ in ranges]
        for name, stack in Gguf().map_tensors(self._draft.model).stacks.items():
            if (spec := stack[0].spec).role != Role.VECTOR:
                stacks[statistics.range_of(spec.block)][name] = tuple(slot.spec.module for slot in stack)
        task = Task("collect", f"sums of {texts.label}", required)
        for own in stacks:
            statistics.merged.append(graph.add(SumsOfImatrix(imatrix=self._imatrices[-1], stacks=own), task))
        return statistics

    def add_imatrix_files(self, _: QuantizeTasks) -> list[Ref]:
        return self._imatrices

    def add_candidate(self) -> list[TensorFile]:
        """The files that an eval job judges."""
        parts, draft = self._draft.inputs.request.candidate, self._draft
        files = {posixpath.basename(file.name): add_attachment(draft, file) for file in parts}
        hashed = [draft.result(ref, TensorFile, stands_alone=True) for ref in files.values()]
        self._candidate = {file.name: (files, sum(part.size for part in parts)) for file in parts[:1]}
        return list(filter(None, hashed))

    def add_evaluations(self, texts: Tokens, exports: Mapping[str, Exported]) -> dict[str, Ref]:
        """Returns a Quality for each, and for a candidate. The source's logits are saved once for all."""
        assert isinstance(texts, Texts)
        subjects = self._candidate | {name: (each.files, each.variant.size) for name, each in exports.items()}
        graph, corpus, runs = self._draft.graph, texts.corpus, {name: list[Ref]() for name in subjects}
        shards: list[tuple[Blob, int]] = list(zip(texts.shards, texts.counts, strict=True))
        for number, (text, count) in enumerate(shards, 1):
            sizes, saved = {"width": corpus.width, "count": count}, count * self._logits_bytes(corpus)
            shard = f"shard {number} of {texts.label}"
            task = self._task("evaluate", f"source, {shard}", corpus, self._size, 2 * saved)
            logits = graph.add(SaveLogits(**self._on_source(), text=text, **sizes), task)
            for name, (files, size) in subjects.items():
                task = self._task("evaluate", f"variant {name}, {shard}", corpus, size, saved)
                runs[name].append(
                    graph.add(CompareLogits(**self._runtime, files=files, logits=logits, **sizes), task)
                )
        if len(shards) == 1:
            return {name: refs[0] for name, refs in runs.items()}
        return {
            name: graph.add(
                PoolQualities(runs=tuple(refs)),
                Task("evaluate", f"variant {name}, summary of {texts.label}", needs.SMALL),
            )
            for name, refs in runs.items()
        }
