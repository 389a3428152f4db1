"""The export stage of a graph: a variant's files, from its encoded and copied tensors."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from cluster.blobs import Blob
from cluster.graph import Task
from cluster.outputs import Ref
from jobs.graphs import needs
from jobs.graphs.draft import weight_in
from jobs.graphs.ingest import add_attachment
from jobs.graphs.quantize import QuantizeTasks, VariantEncoding
from jobs.planner.variants import PlannedVariant
from workers.containers.base import Filling, TensorMap
from workers.containers.gguf.names import gguf_slots
from workers.containers.gguf.transforms import column_order
from workers.model.specs import Role, TensorSpec
from workers.stages.export import Export, FieldOf
from workers.stages.export_imatrix import ExportImatrix, ImatrixEntry
from workers.tensors import StoredTensor
from workers.weights import Weights


@dataclass(frozen=True)
class Exported:
    variant: PlannedVariant
    files: dict[str, Ref]  # The weights, by file name.
    side_files: dict[str, Ref | Blob]

    @property
    def refs(self) -> list[Ref]:
        return [file for file in (self.files | self.side_files).values() if isinstance(file, Ref)]

    def weights(self, specs: Iterable[TensorSpec]) -> Weights:
        slots, choices = self.variant.tensor_map.slots, self.variant.choices
        tensors = {spec.name: weight_in(slots[spec.name], choices[spec.name].activations) for spec in specs}
        return Weights(tensors=tensors, files=tuple(self.files.values()), container=self.variant.container)


def add_export(tasks: QuantizeTasks, variant: PlannedVariant, label: str | None = None) -> Exported:
    draft, encoding = tasks.draft, VariantEncoding(tasks, variant)
    encoded = cache(lambda name: encoding.add(encoding.tensors[name]))

    def content(filling: Filling) -> FieldOf | StoredTensor | tuple[float, ...]:
        tensors = [encoding.tensors[name] for name in filling.tensors]
        if filling.field in ("multiplier", "divisor"):
            scales = map(encoding.tensor_scale, tensors)
            return tuple(scale if filling.field == "multiplier" else 1 / scale for scale in scales)
        (tensor,) = tensors
        if (source := draft.stored(tensor.spec)).type == tensor.type and encoding.values(tensor).is_as_stored:
            return source
        if filling.field == "input divisor":
            return FieldOf(result=encoding.add_input_scale(tensor), field=filling.field, key=tensor.slot.key)
        return FieldOf(result=encoded(tensor.spec.name), field=filling.field, key=tensor.slot.key)

    files = {}
    for file in variant.files:
        listed = {name for name, *_ in file.table}
        contents = {
            key: content(each) if isinstance(each, Filling) else each
            for key, each in variant.layout.contents.items()
            if key in listed or key.partition("[")[0] in listed
        }
        header = draft.graph.give(file.header)
        output = Export(container=variant.container, header=header, size=file.size, contents=contents)
        files[file.name] = draft.graph.add(
            output, Task("export", f"{label or variant.name}/{file.name}", needs.COPYING)
        )
    side_files: dict[str, Ref | Blob] = {
        name: draft.graph.give(data) for name, data in variant.layout.side_files.items()
    }
    side_files |= {name: add_attachment(draft, file) for name, file in variant.attachments.items()}
    return Exported(variant, files, side_files)


def add_imatrix_files(tasks: QuantizeTasks) -> list[Ref]:
    """What an imatrix job publishes."""
    draft, model, entries = tasks.draft, tasks.draft.model, {}
    if draft.inputs.request.kind != "imatrix":
        return []
    ((corpus, statistics),) = tasks.statistics.items()
    for name, stack in TensorMap(model, gguf_slots(model)).stacks.items():
        first = stack[0].spec
        if first == model.head or (first.role == Role.MATRIX and first.is_reached):
            modules = tuple(model.input_module(slot.spec) for slot in stack)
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
