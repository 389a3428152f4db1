"""A graph in the making. Keys depend on tensor and token digests, which earlier tasks must first supply."""

from collections.abc import Iterable

from cluster.blobs import Blob
from cluster.cache import Cache
from cluster.errors import InputError
from cluster.graph import Graph, Task
from cluster.outputs import Ref, V
from jobs.graphs import needs
from jobs.planner.model import Model
from jobs.planner.request import Inputs
from workers.architectures.specs import TensorSpec
from workers.sources.source import RemoteFile, WeightFile
from workers.stages.dequantize import Dequantize, FloatTensor
from workers.stages.ingest import Attach, Ingest, IngestedFile
from workers.tensors import StoredTensor, TensorEntry, piece_sizes
from workers.weights import StoredWeights


def stand_in(label: str, size: int) -> Blob:
    """Takes the place of a blob whose digest is not known yet. Nothing that names one is ever run."""
    return Blob(sha256=Blob.of(label.encode()).sha256, size=size)


def _stand_in_tensor(label: str, type_name: str, shape: tuple[int, ...]) -> StoredTensor:
    pieces = tuple(stand_in(f"{label} {i}", size) for i, size in enumerate(piece_sizes(type_name, shape)))
    return StoredTensor(type=type_name, shape=shape, pieces=pieces)


def _stand_in_file(file: WeightFile, entries: Iterable[TensorEntry]) -> IngestedFile:
    tensors = {e.name: _stand_in_tensor(f"{file.identity} {e.name}", e.type, e.shape) for e in entries}
    return IngestedFile(sha256="", size=file.size, tensors=tensors, peaks=dict.fromkeys(tensors, 1.0))


class Draft:
    """While `waiting` is not empty the graph is an estimate: run those outputs, then draft again."""

    def __init__(self, inputs: Inputs, model: Model, cache: Cache, device: str) -> None:
        self.inputs, self.model, self.cache, self.device = inputs, model, cache, device
        self.recipe = inputs.request.recipe
        self.graph = Graph()
        self.graph.given.update(inputs.contents)
        self.waiting: list[Ref] = []
        self.later: list[Ref] = []  # It will wait for these too, once their keys are known.
        self.is_exact = True  # Whether all that earlier phases waited for is known.
        self.ingests: dict[str, Ref] = {}  # By location.
        checkpoint = model.checkpoint
        packed = (entry for parts in model.packed.values() for entry in parts.values())
        wanted = {
            entry.name for entry in [*checkpoint.entries.values(), *packed, checkpoint.tied_copy] if entry
        }
        self.source_files = [
            self.ingest(file, [entry for entry in entries if entry.name in wanted])
            for file, entries in zip(model.source.weights, model.files, strict=True)
        ]
        self._stored = {name: tensor for file in self.source_files for name, tensor in file.tensors.items()}
        self._peaks = {name: peak for file in self.source_files for name, peak in file.peaks.items()}
        self.next_phase()
        self._dequantize()
        self.next_phase()
        if self.is_exact and (copy := checkpoint.tied_copy):
            self._check_tied(copy)

    def next_phase(self) -> None:
        """What is added from here on may depend on what has been waited for so far."""
        self.is_exact = not self.waiting

    def result(self, ref: Ref, kind: type[V], *, stands_alone: bool = False) -> V | None:
        """The result if the cache has it. If not, the draft waits for it."""
        if not (self.is_exact or stands_alone):
            self.later.append(ref)
        elif found := self.cache.find([ref.key]):
            return found[ref.key].read(kind)
        else:
            self.waiting.append(ref)
        return None

    def read(self, ref: Ref, kind: type[V]) -> V:
        """For a result that has been made or found."""
        return self.cache.results[ref.key].read(kind)

    def _credit(self, ref: Ref, tensors: Iterable[StoredTensor]) -> None:
        self.graph.credit(
            ref, (piece for tensor in tensors for piece in tensor.pieces if isinstance(piece, Blob))
        )

    def ingest(self, file: WeightFile, entries: Iterable[TensorEntry]) -> IngestedFile:
        plain = RemoteFile(**file.model_dump(exclude={"tensors"}))
        output = Ingest(identity=file.identity, tensors=tuple(entries), file=plain)
        ref = self.ingests[file.location] = self.graph.add(output, Task("ingest", file.name, needs.COPYING))
        ingested = self.result(ref, IngestedFile, stands_alone=True) or _stand_in_file(file, output.tensors)
        self._credit(ref, ingested.tensors.values())
        return ingested

    def attach(self, file: RemoteFile) -> Ref:
        return self.graph.add(
            Attach(identity=file.identity, file=file), Task("ingest", file.name, needs.COPYING)
        )

    def _dequantize(self) -> None:
        model, decoded = self.model, {}
        for spec in [*model.tensors, *model.checkpoint.others]:
            entry = model.checkpoint.entries[spec.name]
            if packed := model.packed.get(entry.name):
                parts = {key: self._stored[part.name] for key, part in packed.items()}
                output = Dequantize(
                    name=entry.name, shape=entry.shape, parts=parts, is_gguf=bool(model.header)
                )
                label = f"quantized tensors of {'no block' if spec.block is None else f'block {spec.block}'}"
                ref = self.graph.add(output, Task("ingest", label, needs.decoding(spec)))
                estimate = FloatTensor(tensor=_stand_in_tensor(ref.key, "F32", entry.shape), peak=1)
                decoded[entry.name] = self.result(ref, FloatTensor) or estimate
                self._credit(ref, [decoded[entry.name].tensor])
        self._stored |= {name: found.tensor for name, found in decoded.items()}
        self._peaks |= {name: found.peak for name, found in decoded.items()}

    def _check_tied(self, copy: TensorEntry) -> None:
        if self._stored[copy.name] != self.stored(self.model.architecture.head):
            raise InputError(
                f"config.json of {self.model.source.id} ties the head to the embeddings, but {copy.name} "
                "differs from them. Set tie_word_embeddings to false, or remove that tensor."
            )

    def stored(self, spec: TensorSpec) -> StoredTensor:
        return self._stored[self.model.source_name(spec)]

    def peak(self, spec: TensorSpec) -> float:
        return self._peaks[self.model.source_name(spec)]

    def source_weights(self, specs: Iterable[TensorSpec]) -> StoredWeights:
        return StoredWeights(
            tensors={spec.name: self.stored(spec) for spec in specs}, is_gguf=bool(self.model.header)
        )
