"""The export stage of a graph: a variant's files, from its encoded and copied tensors."""

import math
import posixpath
from collections import defaultdict
from dataclasses import dataclass

from cluster.blobs import Blob
from cluster.graph import Task
from cluster.outputs import Ref
from jobs.graphs import needs
from jobs.graphs.draft import Draft, weight_in
from jobs.graphs.ingest import add_attachment
from jobs.graphs.quantize import VariantEncoding
from jobs.graphs.ranges import tensors_of_range
from jobs.graphs.units import QuantizeTasks
from jobs.planner.variants import PlannedVariant
from workers.containers.base import Filling, PlannedFile, TensorMap
from workers.containers.gguf.mmproj.projector import Projector
from workers.containers.gguf.names import gguf_slots
from workers.containers.gguf.transforms import column_order
from workers.model.specs import Role
from workers.stages.export import Export, Part
from workers.stages.export_imatrix import ExportImatrix, ImatrixEntry
from workers.stages.export_projector import ExportProjector
from workers.weights import Weights, WeightTable


@dataclass(frozen=True)
class Exported:
    draft: Draft
    variant: PlannedVariant
    files: dict[str, Ref]  # The weights, by file name.
    side_files: dict[str, Ref | Blob]
    holders: dict[int | None, set[str]]  # The files that each block is in.
    shared_files: dict[str, Ref]  # At the top of the release.

    @property
    def refs(self) -> list[Ref]:
        return [
            file
            for file in [*(self.files | self.side_files).values(), *self.shared_files.values()]
            if isinstance(file, Ref)
        ]

    @property
    def projector(self) -> Ref | Blob | None:
        if given := self.variant.settings.given_projector:
            return self.side_files[posixpath.basename(self.draft.inputs.request.attachments[given].name)]
        return next(iter(self.shared_files.values()), None)

    def weights(self, blocks: range | None, *, rounding: bool = True) -> Weights:
        """Without `rounding`, activations and the KV cache stay as they are."""
        variant, tables = self.variant, self.draft.tables
        rounding = rounding and variant.rounds_activations
        if (alike := (variant.tensor_map, rounding and variant.name, blocks)) not in tables:
            tensors = (variant.tensor(spec.name) for spec in tensors_of_range(self.draft.model, blocks))
            tables[alike] = WeightTable(
                tensors={t.spec.name: weight_in(t.slot, t.choice if rounding else None) for t in tensors}
            )
        held = sorted({name for block in [None, *(blocks or ())] for name in self.holders[block]})
        return Weights(
            table=tables[alike], files=tuple(map(self.files.__getitem__, held)), container=variant.container
        )


def _export(tasks: QuantizeTasks, encoding: VariantEncoding, file: PlannedFile) -> Export:
    variant, parts, numbers, static_scales = encoding.variant, {}, {}, {}
    for name, *_ in file.table:
        if not isinstance(filling := variant.layout.contents[name], Filling):
            numbers[name] = filling
            continue
        field, stack = filling.field, variant.tensor_map.stacks[filling.slot]
        first = variant.tensors[filling.slot]
        if field in ("multiplier", "divisor"):
            scales = (encoding.tensor_scale(variant.tensor_in(slot)) for slot in stack)
            numbers[name] = tuple(scale if field == "multiplier" else 1 / scale for scale in scales)
        elif field == "input divisor":
            static_scales[name] = encoding.add_input_scale(first)
        elif field in ("keys", "values"):
            static_scales[name] = encoding.add_cache_scale(first, field)
        elif first.slot.is_stacked:
            starts = tasks.batch_starts(variant.tensor_map, name)
            parts[name] = tuple(Part(encoding.stored_or_encoded(variant.tensor_in(each))) for each in starts)
        else:
            index = tasks.places[first.spec.name][1]
            parts[name] = (Part(encoding.stored_or_encoded(first), field, index, filling.slot),)
    header = tasks.draft.graph.give(*file.header_parts)
    return Export(
        container=variant.container,
        header=header,
        size=file.size,
        parts=parts,
        numbers=numbers,
        static_scales=static_scales,
    )


def _add_projector(draft: Draft, projector: Projector) -> Ref:
    file, sources = projector.file, projector.sources.items()
    output = ExportProjector(
        header=draft.graph.give(*file.header_parts),
        size=file.size,
        table=file.table,
        sources={name: (draft.stored(spec), change) for name, (spec, change) in sources},
    )
    return draft.graph.add(output, Task("export", file.name, needs.COPYING))


def add_export(tasks: QuantizeTasks, variant: PlannedVariant, label: str | None = None) -> Exported:
    draft, encoding, files, holders = tasks.draft, VariantEncoding(tasks, variant), {}, defaultdict(set)
    for file in variant.files:
        task = Task("export", f"{label or variant.name}/{file.name}", needs.COPYING)
        files[file.name] = draft.graph.add(_export(tasks, encoding, file), task)
        for name, *_ in file.table:
            if isinstance(filling := variant.layout.contents[name], Filling):
                holders[variant.tensor_map.stacks[filling.slot][0].spec.block].add(file.name)
    side_files: dict[str, Ref | Blob] = {
        name: draft.graph.give(data) for name, data in variant.layout.side_files.items()
    }
    side_files |= {name: add_attachment(draft, file) for name, file in variant.attachments.items()}
    projector = draft.plan.projector_of(variant)
    shared = {projector.file.name: _add_projector(draft, projector)} if projector else {}
    return Exported(draft, variant, files, side_files, holders, shared)


def add_imatrix_files(tasks: QuantizeTasks) -> list[Ref]:
    """What an imatrix job publishes."""
    draft, model, entries = tasks.draft, tasks.draft.model, {}
    if draft.inputs.request.kind != "imatrix":
        return []
    ((corpus, statistics),) = tasks.statistics.items()
    for name, stack in TensorMap(model, gguf_slots(model)).stacks.items():
        first = stack[0].spec
        if first == model.head or (first.role == Role.MATRIX and stack[0].is_reached):
            heads = math.prod(stack[0].shape[:-2])  # llama-quantize wants a row for each.
            modules = tuple(model.input_module(slot.spec) for slot in stack) * heads
            entries[name] = ImatrixEntry(
                modules=modules, columns=first.shape[-1], order=column_order(stack[0].transform)
            )
    output = ExportImatrix(
        ranges=tuple(statistics.merged),
        entries=entries,
        width=corpus.width,
        head=model.network.head,
        datasets=tuple(file.name for file in corpus.files) or ("model-written",),
    )
    return [draft.graph.add(output, Task("export", "imatrix", needs.COPYING))]
