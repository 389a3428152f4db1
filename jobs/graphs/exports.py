"""The export stage of a graph: a variant's files, from its encoded and copied tensors."""

from dataclasses import dataclass

from cluster.blobs import Blob
from cluster.graph import Task
from cluster.outputs import Ref
from jobs.graphs import needs
from jobs.graphs.encodings import Encoders, Encodings
from jobs.planner.gguf_files import computed_tensors, scale_names
from jobs.planner.safetensors_files import stored_as
from jobs.planner.variants import PlannedVariant
from workers.architectures.specs import TensorSpec, unstacked_name
from workers.containers.safetensors.schemes import Scheme
from workers.stages.export_gguf import ExportGguf
from workers.stages.export_safetensors import ExportSafetensors, FieldOf
from workers.stages.quantize import Values
from workers.tensors import StoredTensor
from workers.weights import GgufWeights, SafetensorsWeights


@dataclass(frozen=True)
class Export:
    variant: PlannedVariant
    files: dict[str, Ref]  # The weights, by file name.
    side_files: dict[str, Ref | Blob]

    def weights(self, _: list[TensorSpec] | None = None) -> GgufWeights | SafetensorsWeights:
        files, scheme = tuple(self.files.values()), self.variant.scheme
        if scheme is None:
            return GgufWeights(files=files)
        return SafetensorsWeights(files=files, prefix=self.variant.prefix, activations=scheme.activations)


def _gguf(shared: Encoders, variant: PlannedVariant) -> list[ExportGguf]:
    encodings = Encodings(shared, variant)
    encoded = {tensor.name: encodings.add(tensor) for tensor in variant.tensors}
    vectors = dict(computed_tensors(shared.draft.model))
    for tensor in (tensor for tensor in variant.tensors if tensor.choice.is_scaled):
        # llama.cpp loads `.input_scale` and never reads it, so it is 1.
        for name, value in zip(
            scale_names(tensor.spec.gguf), [encodings.tensor_scale(tensor), 1.0], strict=True
        ):
            vectors[name] = (*vectors.get(name, ()), value)
    outputs = []
    for file in variant.files:
        contents: dict[str, Ref | tuple[float, ...]] = {}
        for name, _, shape in file.table:
            experts = range(shape[0]) if name not in encoded and name not in vectors else [None]
            for each in (unstacked_name(name, expert) for expert in experts):
                contents[each] = vectors.get(each) or encoded[each]
        outputs.append(ExportGguf(header=shared.draft.graph.give(file.header), tensors=contents))
    return outputs


def _safetensors(shared: Encoders, variant: PlannedVariant, scheme: Scheme) -> list[ExportSafetensors]:
    draft, encodings = shared.draft, Encodings(shared, variant)
    contents: dict[str, FieldOf | StoredTensor] = {}
    for tensor in variant.tensors:
        source = draft.stored(tensor.spec)
        if source.type == tensor.type and encodings.values(tensor.spec) == Values(source=source):
            contents[tensor.name] = source
            continue
        encoded, scale = encodings.add(tensor), encodings.tensor_scale(tensor)
        for (name, *_), field in stored_as(tensor, scheme, draft.model.dtype).items():
            result = encoded
            if field == "input divisor":
                result = encodings.input_scale(draft.model.sharing_input(tensor.spec)[0].gguf)
            contents[name] = FieldOf(result=result, field=field, tensor_scale=scale)
    return [
        ExportSafetensors(
            header=draft.graph.give(file.header),
            size=file.size,
            tensors={name: contents[name] for name, *_ in file.table},
        )
        for file in variant.files
    ]


def add_export(shared: Encoders, variant: PlannedVariant, label: str | None = None) -> Export:
    draft = shared.draft
    outputs = _safetensors(shared, variant, variant.scheme) if variant.scheme else _gguf(shared, variant)
    files = {
        file.name: draft.graph.add(
            output, Task("export", f"{label or variant.name}/{file.name}", needs.COPYING)
        )
        for file, output in zip(variant.files, outputs, strict=True)
    }
    side_files: dict[str, Ref | Blob] = {
        name: draft.graph.give(data) for name, data in variant.side_files.items()
    }
    return Export(
        variant, files, side_files | {name: draft.attach(file) for name, file in variant.attachments.items()}
    )
