"""The start of a graph whose source goes through llama.cpp's script. The rest is planned from the result."""

import json
from contextlib import suppress

from cluster.blobs import Blob
from cluster.errors import DamagedBlob
from cluster.graph import Task
from cluster.outputs import Ref
from jobs.graphs import needs
from jobs.graphs.draft import Draft
from jobs.graphs.ingest import add_attachment, credit
from jobs.planner.conversion import Conversion
from jobs.planner.request import default_name
from workers.containers.safetensors.header import INDEX
from workers.runtimes.conversion_script import SCRIPT_NAME, only_data
from workers.stages.convert import Convert, Converted
from workers.tensors import TensorFile


def add_conversion(draft: Draft, conversion: Conversion) -> tuple[Ref, list[Ref]]:
    """Returns a Converted, and a TensorFile for each of the checkpoint's weights files."""
    model, weights = conversion.original, conversion.original.source.weights
    # The names and the index are ours, so that the script opens these files and no others.
    names = [f"model-{number:05}-of-{len(weights):05}.safetensors" for number in range(1, len(weights) + 1)]
    placed = {entry.name: name for name, file in zip(names, weights, strict=True) for entry in file.tensors}
    small = only_data(model.side_files) | {INDEX: json.dumps({"weight_map": placed}).encode()}
    copies = [add_attachment(draft, file) for file in weights]
    files: dict[str, Ref | Blob] = {name: draft.graph.give(data) for name, data in small.items()}
    output = Convert(
        name=default_name(model.source.id),
        files=files | dict(zip(names, copies, strict=True)),
        float_type=model.dtype,
        script_sha256=conversion.script_sha256,
        script=conversion.script,
    )
    return draft.graph.add(output, Task("ingest", SCRIPT_NAME, needs.converting(model))), copies


def await_conversion(draft: Draft, conversion: Conversion) -> tuple[Converted, bytes] | None:
    """The result and its header, if the cache has them."""
    ref, copies = add_conversion(draft, conversion)
    hashed = [draft.result(copy, TensorFile) for copy in copies]  # For the manifest.
    if (converted := draft.result(ref, Converted)) and all(hashed):
        with suppress(DamagedBlob):
            return converted, draft.cache.blobs.get(converted.metadata)
        draft.cache.doubt(ref.key)
        draft.waiting.append(ref)
    # A submitter uploads the local files that this first graph names, and it may be all that it sees.
    request = draft.inputs.request
    for file in [*request.attachments.values(), *request.candidate]:
        add_attachment(draft, file)
    return None


def add_converted(draft: Draft, conversion: Conversion) -> tuple[Converted, list[TensorFile]]:
    """Once it has been waited for. It stays in the graph, so that a lost tensor is made again."""
    ref, copies = add_conversion(draft, conversion)
    credit(draft, ref, (converted := draft.read(ref, Converted)).tensors.values())
    return converted, [draft.read(copy, TensorFile) for copy in copies]
