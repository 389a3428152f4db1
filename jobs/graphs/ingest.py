"""The ingest stage of a graph: the source's tensors into the store, as floats."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate

from cluster.blobs import Span
from cluster.documents import sha256_hex
from cluster.errors import InputError
from cluster.graph import Task
from cluster.outputs import Output, Ref
from cluster.packs import PACK_BYTES
from jobs.graphs import needs
from jobs.graphs.draft import Draft, WeightsOf, weight_in
from jobs.graphs.ranges import tensors_of_range
from workers.containers.base import TensorMap
from workers.containers.gguf.container import Gguf
from workers.containers.gguf.names import gguf_slots
from workers.containers.safetensors.declarations import CompressedTensors
from workers.model.specs import TensorSpec
from workers.model.stacks import with_cuts
from workers.sources.source import RemoteFile, WeightFile
from workers.sources.tying import HeadDiffers
from workers.stages.dequantize import Dequantize, FloatTensors
from workers.stages.ingest import Attach, Ingest, IngestedFile
from workers.stages.merge import Adapted, MergeAdapter
from workers.stages.repack_mxfp4 import RepackMxfp4
from workers.tensors import StoredTensor, TensorEntry, TensorInfo, stored_bytes
from workers.weights import Weights, WeightTable


def _stand_in_tensors(
    draft: Draft, label: str, entries: Iterable[tuple[str, str, tuple[int, ...]]]
) -> dict[str, StoredTensor]:
    """They fill packs much as the real ones will."""
    sizes = {entry: stored_bytes(*entry[1:]) for entry in entries}
    starts = list(accumulate(sizes.values(), initial=0))
    packs = [
        draft.graph.stand_in(f"{label} {at}", min(PACK_BYTES, starts[-1] - at))
        for at in range(0, starts[-1] + 1, PACK_BYTES)
    ]
    tensors = {}
    for ((name, kind, shape), size), start in zip(sizes.items(), starts, strict=False):
        own, digest = (
            packs[start // PACK_BYTES : (start + size) // PACK_BYTES + 1],
            sha256_hex(f"{label} {name}".encode()),
        )
        pieces = tuple(Span(pack, 0, size // len(own), digest) for pack in own)
        tensors[name] = StoredTensor(type=kind, shape=shape, pieces=pieces)
    return tensors


def credit(draft: Draft, ref: Ref, tensors: Iterable[StoredTensor]) -> None:
    draft.graph.credit(ref, (piece.pack for tensor in tensors for piece in tensor.pieces))


def add_file(draft: Draft, file: WeightFile, entries: Iterable[TensorEntry]) -> tuple[Ref, IngestedFile]:
    plain = RemoteFile(**file.model_dump(exclude={"tensors"}))
    output = Ingest(identity=file.identity, tensors=tuple(entries), file=plain)
    ref = draft.graph.add(output, Task("ingest", file.name, needs.COPYING))
    if not (ingested := draft.result(ref, IngestedFile, stands_alone=True)):
        tensors = _stand_in_tensors(draft, file.identity, ((e.name, e.type, e.shape) for e in output.tensors))
        ingested = IngestedFile(sha256="", size=file.size, tensors=tensors, peaks=dict.fromkeys(tensors, 1.0))
    credit(draft, ref, ingested.tensors.values())
    return ref, ingested


def add_attachment(draft: Draft, file: RemoteFile) -> Ref:
    return draft.graph.add(
        Attach(identity=file.identity, file=file), Task("ingest", file.name, needs.COPYING)
    )


def _add_floats(draft: Draft, output: Output, task: Task, made: list[TensorInfo]) -> None:
    """What it makes takes the place of the source's tensors of those names."""
    if not (found := draft.result(ref := draft.graph.add(output, task), FloatTensors)):
        tensors = _stand_in_tensors(draft, ref.key, made)
        found = FloatTensors(tensors=tensors, peaks=dict.fromkeys(tensors, 1.0))
    credit(draft, ref, found.tensors.values())
    draft.tensors |= found.tensors
    draft.peaks |= found.peaks


def _add_dequantized(draft: Draft) -> None:
    model = draft.model
    container = Gguf() if model.header else CompressedTensors()  # Its reader takes ModelOpt and FP8 too.
    by_block: dict[int | None, dict[str, TensorSpec]] = defaultdict(dict)
    for spec in [*model.tensors, *model.checkpoint.others]:
        if (name := model.source_name(spec)) in model.packed:
            by_block[spec.block][name] = spec
    for block, specs in by_block.items():
        shapes = {name: model.checkpoint.entries[spec.name].shape for name, spec in specs.items()}
        output: Output
        if all("blocks" in model.packed[name] for name in specs):
            own = {n: {key: draft.tensors[part.name] for key, part in model.packed[n].items()} for n in specs}
            output, kind = RepackMxfp4(matrices=own), "MXFP4"
        else:
            parts = {part.name: draft.tensors[part.name] for n in specs for part in model.packed[n].values()}
            output, kind = Dequantize(shapes=shapes, parts=parts, container=container), "F32"
        label = f"quantized tensors of {'no block' if block is None else f'block {block}'}"
        task = Task("ingest", label, needs.decoding(*specs.values()))
        _add_floats(draft, output, task, [(name, kind, shape) for name, shape in shapes.items()])


def _add_merged(draft: Draft) -> None:
    """A tied head starts from the embeddings as they were, so every start is looked up first."""
    model, by_block = draft.model, defaultdict[int | None, dict[str, Adapted]](dict)
    blocks = {model.source_name(spec): spec.block for spec in model.tensors} if model.merges else {}
    for name, merge in model.merges.items():
        parts = {part: draft.tensors[entry.name] for part, entry in merge.parts.items()}
        by_block[blocks.get(name)][name] = Adapted(parts=parts, scale=merge.scale, type=merge.type)
    for block, tensors in by_block.items():
        task = Task(
            "ingest", f"adapter in {'no block' if block is None else f'block {block}'}", needs.COPYING
        )
        made = [(name, each.type, each.parts["start"].shape) for name, each in tensors.items()]
        _add_floats(draft, MergeAdapter(tensors=tensors), task, made)


def add_source(draft: Draft, converted: IngestedFile | None) -> list[IngestedFile]:
    model, checkpoint, files = draft.model, draft.model.checkpoint, []
    packed = (entry for parts in model.packed.values() for entry in parts.values())
    needed = [*checkpoint.entries.values(), *checkpoint.tied_copies.values(), *packed]
    needed += [entry for merge in model.merges.values() for entry in merge.parts.values()]
    wanted = {entry.name for entry in needed}
    for file in model.source.weights:
        entries = with_cuts({entry.name: entry for entry in file.tensors}, model.cuts).values()
        files.append(converted or add_file(draft, file, (e for e in entries if e.name in wanted))[1])
        draft.tensors |= files[-1].tensors
        draft.peaks |= files[-1].peaks
    draft.next_phase()
    _add_dequantized(draft)
    draft.next_phase()
    _add_merged(draft)
    draft.next_phase()
    for name, copy in checkpoint.tied_copies.items():
        if draft.is_exact and not draft.tensors[copy.name].equals(draft.tensors[name]):
            if not model.source.has_own_head:
                raise HeadDiffers
            raise InputError(
                f"{model.source.id} must tie two tensors, but {copy.name} differs from {name}. "
                "Remove the one that is stale."
            )
    return files


def add_candidate(draft: Draft) -> tuple[list[IngestedFile], dict[str, WeightsOf]]:
    """The files that an eval job judges, and their weights under the first one's name."""
    parts, model, container = draft.inputs.request.candidate, draft.model, Gguf()
    added = [add_file(draft, file, TensorMap(model, gguf_slots(model)).apart(file.tensors)) for file in parts]

    def weights(blocks: range | None) -> Weights:
        specs = tensors_of_range(model, blocks)
        tensors = {spec.name: weight_in(gguf_slots(model)[spec.name]) for spec in specs}
        # llama.cpp uses a head of its own wherever a file has one, even if the model ties it.
        head = tensors.get(model.network.head_weight)
        if head and any("output.weight" in file.tensors for _, file in added):
            tensors[f"{model.network.head}.weight"] = replace(head, place="output.weight")
        return Weights(
            table=WeightTable(tensors=tensors), files=tuple(ref for ref, _ in added), container=container
        )

    return [file for _, file in added], {file.name: weights for file in parts[:1]}
