"""A graph in the making. Keys depend on tensor and token digests, which earlier tasks must first supply."""

from collections.abc import Iterable
from functools import cached_property

from cluster.blobs import Blob
from cluster.cache import Cache
from cluster.errors import InputError
from cluster.graph import Graph, Task
from cluster.outputs import Ref, V
from jobs.graphs import needs
from jobs.planner.model import Model
from jobs.planner.request import Inputs
from workers.architectures.base import TensorSpec
from workers.sources.source import RemoteFile, WeightFile
from workers.stages.ingest import Ingest, IngestedFile
from workers.tensors import StoredTensor, TensorEntry, piece_rows, stored_bytes
from workers.weights import SourceWeights


def stand_in(label: str, size: int) -> Blob:
    """Takes the place of a blob whose digest is not known yet. Nothing that names one is ever run."""
    return Blob(sha256=Blob.of(label.encode()).sha256, size=size)


def _stand_in_file(file: WeightFile, entries: Iterable[TensorEntry]) -> IngestedFile:
    tensors = {}
    for entry in entries:
        sizes = [stored_bytes(entry.type, (rows, entry.shape[-1])) for rows in piece_rows(entry.shape)]
        pieces = tuple(stand_in(f"{file.identity} {entry.name} {i}", size) for i, size in enumerate(sizes))
        tensors[entry.name] = StoredTensor(type=entry.type, shape=entry.shape, pieces=pieces)
    return IngestedFile(sha256="", size=file.size, tensors=tensors, peaks=dict.fromkeys(tensors, 1.0))


class Draft:
    """While `waiting` is not empty the graph is an estimate: run those outputs, then draft again."""

    def __init__(self, inputs: Inputs, model: Model, cache: Cache, device: str) -> None:
        self.inputs, self.model, self.cache, self.device = inputs, model, cache, device
        self.recipe = inputs.request.recipe
        self.graph = Graph()
        self.graph.given.update(inputs.contents)
        self.waiting: list[Ref] = []
        self.later: list[Ref] = []  # It will wait for these too, once it knows the weights.
        self.ingests: dict[str, Ref] = {}  # By location.
        checkpoint = model.checkpoint
        wanted = {entry.name for entry in [*checkpoint.entries.values(), checkpoint.tied_copy] if entry}
        self.source_files = [
            self.ingest(file, [entry for entry in file.tensors if entry.name in wanted])
            for file in model.source.weights
        ]
        self.knows_weights = not self.waiting
        self._stored = {name: tensor for file in self.source_files for name, tensor in file.tensors.items()}
        if self.knows_weights and (copy := checkpoint.tied_copy):
            self._check_tied(copy)

    def result(self, ref: Ref, kind: type[V]) -> V | None:
        """The result if the cache has it. If not, the draft waits for it."""
        if found := self.cache.find([ref.key]):
            return found[ref.key].read(kind)
        self.waiting.append(ref)
        return None

    def ingest(self, file: WeightFile, entries: Iterable[TensorEntry]) -> IngestedFile:
        plain = RemoteFile(**file.model_dump(exclude={"tensors"}))
        output = Ingest(identity=file.identity, tensors=tuple(entries), file=plain)
        ref = self.ingests[file.location] = self.graph.add(output, Task("ingest", file.name, needs.COPYING))
        ingested = self.result(ref, IngestedFile) or _stand_in_file(file, output.tensors)
        pieces = (piece for tensor in ingested.tensors.values() for piece in tensor.pieces)
        self.graph.credit(ref, (piece for piece in pieces if isinstance(piece, Blob)))
        return ingested

    def _check_tied(self, copy: TensorEntry) -> None:
        if self._stored[copy.name] != self.stored(self.model.architecture.head):
            raise InputError(
                f"config.json of {self.model.source.id} ties the head to the embeddings, but {copy.name} "
                "differs from them. Set tie_word_embeddings to false, or remove that tensor."
            )

    @cached_property
    def _peaks(self) -> dict[str, float]:
        return {name: peak for file in self.source_files for name, peak in file.peaks.items()}

    def stored(self, spec: TensorSpec) -> StoredTensor:
        return self._stored[self.model.checkpoint.entries[spec.name].name]

    def peak(self, spec: TensorSpec) -> float:
        return self._peaks[self.model.checkpoint.entries[spec.name].name]

    def source_weights(self, specs: Iterable[TensorSpec]) -> SourceWeights:
        return SourceWeights(tensors={spec.name: self.stored(spec) for spec in specs})
