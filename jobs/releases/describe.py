"""Fills in a manifest from a plan and the results of its graph."""

import platform
import posixpath
from importlib.metadata import version

from cluster.blobs import Blob
from cluster.documents import fingerprint, now, sha256_hex
from jobs.graphs.draft import Draft
from jobs.graphs.job import JobDraft
from jobs.graphs.tokens import Tokens
from jobs.planner.model import Model
from jobs.planner.plan import PlannedVariant
from jobs.planner.request import DataFile
from jobs.recipe_file import map_paths
from jobs.releases.manifest import (
    Check,
    DataRecord,
    Dropped,
    File,
    Manifest,
    Measurement,
    SourceRecord,
    TensorRecord,
    VariantRecord,
)
from workers.sources.resolve import LICENCE
from workers.stages.evaluate import Quality
from workers.stages.export import ExportedFile
from workers.stages.quantize import Outcome
from workers.tensors import TensorFile

_TOOLS = ("quantfleet", "torch", "transformers", "tokenizers", "gguf", "numba", "numpy", "ray")
MEASUREMENT_METHOD = (
    "The files, decoded by the gguf package, against the source, both run by transformers in float32. "
    "KL is over the whole vocabulary, on the second half of each window, as llama-perplexity scores it."
)


def file_record(path: str, content: Blob | DataFile | TensorFile) -> File:
    return File(path=path, size=content.size, sha256=content.sha256)


def source_record(draft: Draft) -> SourceRecord:
    model, source = draft.model, draft.model.source
    return SourceRecord(
        kind=source.kind,
        id=source.id,
        revision=source.revision,
        architecture=model.architecture.model_type,
        parameters=model.parameters,
        weights=[
            file_record(file.name, read)
            for file, read in zip(source.weights, draft.source_files, strict=True)
        ],
        side_files=[file_record(name, blob) for name, blob in source.side_files.items()],
        dropped_files=[Dropped(name=name, reason="not needed to run a GGUF") for name in source.unused_files],
        dropped_tensors=[Dropped(name=name, reason=why) for name, why in model.checkpoint.dropped.items()],
    )


def data_record(draft: Draft, tokens: Tokens) -> DataRecord:
    assert tokens.windows is not None
    ids, files = tokens.windows.array(), tokens.corpus.files
    return DataRecord(
        origin="files" if files else "model-written",
        files=[file_record(file.name, file) for file in files],
        tokens=ids.size,
        window_tokens=tokens.corpus.width,
        tokens_sha256=sha256_hex(ids.tobytes()),
        special_tokens_parsed=draft.recipe.parse_special or not files,
    )


def tensor_records(model: Model, variant: PlannedVariant, outcomes: dict[str, Outcome]) -> list[TensorRecord]:
    def added(name: str, length: int, rule: str) -> TensorRecord:
        return TensorRecord(
            name=name,
            source_name=None,
            shape=(length,),
            type="F32",
            size=4 * length,
            rule=rule,
            method=None,
            fallbacks=(),
        )

    computed = model.architecture.computed_tensors()
    records = [added(name, len(values), "computed from config.json") for name, values in computed.items()]
    for tensor in variant.tensors:
        spec = tensor.spec
        outcome = outcomes.get(spec.gguf, Outcome())
        records.append(
            TensorRecord(
                name=spec.gguf,
                source_name=model.checkpoint.entries[spec.name].name,
                shape=spec.shape,
                type=tensor.type,
                size=tensor.size,
                rule=tensor.rule,
                method=outcome.method or tensor.method,
                fallbacks=tensor.fallbacks + outcome.notes,
            )
        )
        records += [added(name, 1, "tensor scale") for name in tensor.scale_names]
    return records


def measurement(draft: JobDraft, name: str) -> Measurement:
    quality = draft.cache.results[draft.quality[name].key].read(Quality)
    return Measurement(**quality.model_dump(), method=MEASUREMENT_METHOD)


def tool_versions() -> dict[str, str]:
    return {"python": platform.python_version(), **{tool: version(tool) for tool in _TOOLS}}


def content_id(
    name: str, source: SourceRecord, files: list[File], data: list[DataRecord | None], device: str
) -> str:
    """The same inputs and files give the same id, whichever job or version of quantfleet makes them.

    So this names its fields one by one: changing it would make every unchanged release look new.
    """
    everything = [(file.path, file.sha256) for file in [*source.weights, *source.side_files, *files]]
    tokens = [record and record.tokens_sha256 for record in data]
    return fingerprint([name, source.id, source.revision, everything, tokens, device])[:16]


def _variant_record(draft: JobDraft, variant: PlannedVariant) -> VariantRecord:
    exports = [draft.cache.results[ref.key].read(ExportedFile) for ref in draft.exports[variant.name]]
    calibration = None
    if isinstance(data := variant.statistics, DataFile):
        calibration = DataRecord(origin="imatrix-file", files=[file_record(data.name, data)])
    elif data:
        calibration = data_record(draft, draft.calibration[data])
    quality, evaluated = None, Check(name="evaluation", status="not run", detail="eval_tokens is 0")
    if variant.name in draft.quality:
        quality = measurement(draft, variant.name)
        detail = "The files decode and give finite logits. No limit was set on their quality."
        evaluated = Check(name="evaluation", status="passed", detail=detail)
    outcomes = {name: outcome for export in exports for name, outcome in export.outcomes.items()}
    return VariantRecord(
        name=variant.name,
        type=variant.type,
        container="gguf",
        method=variant.method,
        calibration=calibration,
        size=variant.size,
        bits_per_weight=variant.bits_per_weight,
        files=[
            file_record(f"{variant.name}/{file.name}", e)
            for file, e in zip(variant.files, exports, strict=True)
        ],
        quality=quality,
        checks=[
            evaluated,
            Check(name="runtime", status="not run", detail="The job did not start llama.cpp."),
        ],
        tensors=tensor_records(draft.model, variant, outcomes),
    )


def describe_release(draft: JobDraft, job: str) -> Manifest:
    request, source = draft.inputs.request, draft.model.source
    model = f"{source.id}@{source.revision}" if source.revision else source.id
    portable = map_paths(request.recipe, posixpath.basename).model_copy(
        update={"model": model, "name": request.name}
    )
    recipe = portable.model_dump(mode="json", exclude_none=True)
    manifest = Manifest(
        name=request.name,
        id="",
        job=job,
        created=now(),
        tools=tool_versions(),
        device=draft.device,
        source=source_record(draft),
        recipe=recipe,
        recipe_sha256=fingerprint(recipe),
        evaluation=data_record(draft, draft.evaluation) if draft.evaluation else None,
        variants=[_variant_record(draft, variant) for variant in draft.plan.variants],
        files=[
            file_record(name, blob) for name, blob in source.side_files.items() if LICENCE.fullmatch(name)
        ],
        warnings=draft.plan.warnings,
    )
    files = [file for variant in manifest.variants for file in variant.files]
    data = [manifest.evaluation, *(variant.calibration for variant in manifest.variants)]
    return manifest.model_copy(
        update={"id": content_id(request.name, manifest.source, files, data, draft.device)}
    )
