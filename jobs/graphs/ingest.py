"""The ingest stage of a graph: the source's tensors into the store, as floats."""

from collections.abc import Iterable

from cluster.blobs import Blob
from cluster.errors import InputError
from cluster.graph import Task
from cluster.outputs import Ref
from jobs.graphs import needs
from jobs.graphs.draft import Draft, WeightsOf, stand_in, weight_in
from workers.containers.gguf.container import Gguf
from workers.containers.gguf.names import gguf_slots
from workers.containers.safetensors.declarations import CompressedTensors
from workers.model.specs import TensorSpec
from workers.model.stacks import with_cuts
from workers.sources.source import RemoteFile, WeightFile
from workers.stages.dequantize import Dequantize, FloatTensor
from workers.stages.ingest import Attach, Ingest, IngestedFile
from workers.tensors import StoredTensor, TensorEntry, piece_sizes
from workers.weights import Weights


def _stand_in_tensor(label: str, type_name: str, shape: tuple[int, ...]) -> StoredTensor:
    pieces = tuple(stand_in(f"{label} {i}", size) for i, size in enumerate(piece_sizes(type_name, shape)))
    return StoredTensor(type=type_name, shape=shape, pieces=pieces)


def _credit(draft: Draft, ref: Ref, tensors: Iterable[StoredTensor]) -> None:
    draft.graph.credit(
        ref, (piece for tensor in tensors for piece in tensor.pieces if isinstance(piece, Blob))
    )


def add_file(draft: Draft, file: WeightFile, entries: Iterable[TensorEntry]) -> tuple[Ref, IngestedFile]:
    plain = RemoteFile(**file.model_dump(exclude={"tensors"}))
    output = Ingest(identity=file.identity, tensors=tuple(entries), file=plain)
    ref = draft.graph.add(output, Task("ingest", file.name, needs.COPYING))
    if not (ingested := draft.result(ref, IngestedFile, stands_alone=True)):
        tensors = {
            e.name: _stand_in_tensor(f"{file.identity} {e.name}", e.type, e.shape) for e in output.tensors
        }
        ingested = IngestedFile(sha256="", size=file.size, tensors=tensors, peaks=dict.fromkeys(tensors, 1.0))
    _credit(draft, ref, ingested.tensors.values())
    return ref, ingested


def add_attachment(draft: Draft, file: RemoteFile) -> Ref:
    return draft.graph.add(
        Attach(identity=file.identity, file=file), Task("ingest", file.name, needs.COPYING)
    )


def _add_dequantized(draft: Draft) -> None:
    model, decoded = draft.model, {}
    container = Gguf() if model.header else CompressedTensors()  # Its reader takes ModelOpt and FP8 too.
    for spec in [*model.tensors, *model.checkpoint.others]:
        entry = model.checkpoint.entries[spec.name]
        if packed := model.packed.get(entry.name):
            parts = {part.name: draft.tensors[part.name] for part in packed.values()}
            output = Dequantize(name=entry.name, shape=entry.shape, parts=parts, container=container)
            label = f"quantized tensors of {'no block' if spec.block is None else f'block {spec.block}'}"
            ref = draft.graph.add(output, Task("ingest", label, needs.decoding(spec)))
            estimate = FloatTensor(tensor=_stand_in_tensor(ref.key, "F32", entry.shape), peak=1)
            decoded[entry.name] = draft.result(ref, FloatTensor) or estimate
            _credit(draft, ref, [decoded[entry.name].tensor])
    draft.tensors |= {name: found.tensor for name, found in decoded.items()}
    draft.peaks |= {name: found.peak for name, found in decoded.items()}


def add_source(draft: Draft) -> list[IngestedFile]:
    model, checkpoint, files = draft.model, draft.model.checkpoint, []
    packed = (entry for parts in model.packed.values() for entry in parts.values())
    needed = [*checkpoint.entries.values(), *checkpoint.tied_copies.values(), *packed]
    wanted = {entry.name for entry in needed}
    for file in model.source.weights:
        entries = with_cuts({entry.name: entry for entry in file.tensors}, checkpoint.cuts).values()
        files.append(add_file(draft, file, (entry for entry in entries if entry.name in wanted))[1])
        draft.tensors |= files[-1].tensors
        draft.peaks |= files[-1].peaks
    draft.next_phase()
    _add_dequantized(draft)
    draft.next_phase()
    for name, copy in checkpoint.tied_copies.items():
        if draft.is_exact and draft.tensors[copy.name] != draft.tensors[name]:
            raise InputError(
                f"config.json of {model.source.id} ties two tensors, but {copy.name} differs from {name}. "
                "Set tie_word_embeddings to false, or remove that tensor."
            )
    return files


def add_candidate(draft: Draft) -> tuple[list[IngestedFile], dict[str, WeightsOf]]:
    """The files that an eval job judges, and their weights under the first one's name."""
    parts, model, container = draft.inputs.request.candidate, draft.model, Gguf()
    added = [add_file(draft, file, container.apart(file.tensors)) for file in parts]

    def weights(specs: Iterable[TensorSpec]) -> Weights:
        tensors = {spec.name: weight_in(gguf_slots(model)[spec.name]) for spec in specs}
        # llama.cpp uses a head of its own wherever a file has one, even if the model ties it.
        head = tensors.get(model.network.head_weight)
        if head and any("output.weight" in file.tensors for _, file in added):
            tensors[f"{model.network.head}.weight"] = head.model_copy(update={"place": "output.weight"})
        return Weights(tensors=tensors, files=tuple(ref for ref, _ in added), container=container)

    return [file for _, file in added], {file.name: weights for file in parts[:1]}
