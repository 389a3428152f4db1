"""The parts that manifests and reports share: the source, the data, the recipe and the id."""

import platform
import posixpath
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from cluster.blobs import Blob
from cluster.documents import fingerprint, now, sha256_hex
from jobs.graphs.job import JobGraph
from jobs.graphs.tokens import Tokens
from jobs.planner.plan import Plan
from jobs.planner.request import DataFile, Request
from jobs.recipes.files import map_paths
from jobs.releases.manifest import (
    Coverage,
    DataRecord,
    Dropped,
    File,
    Manifest,
    Measurement,
    SourceRecord,
    VariantRecord,
)
from workers.containers.gguf.container import Gguf
from workers.sources.files import is_on_hub
from workers.sources.resolve import LICENCE
from workers.stages.collect import Merged
from workers.stages.evaluate import Quality
from workers.tensors import TensorFile

_TOOLS = ("quantfleet", "torch", "transformers", "tokenizers", "gguf", "numba", "numpy", "scipy", "ray")
_METHOD = (
    "The files, decoded by {decoder}, against the source, both run by transformers in float32. {inputs}"
    "KL is over the whole vocabulary, on the second half of each window, as llama-perplexity scores it."
)


def file_record(path: str, content: Blob | DataFile | TensorFile) -> File:
    return File(path=path, size=content.size, sha256=content.sha256)


def source_record(plan: Plan, digests: Sequence[str]) -> SourceRecord:
    """`digests` are of the weights files."""
    model, source = plan.model, plan.model.source
    return SourceRecord(
        kind=source.kind,
        id=source.id,
        revision=source.revision,
        architecture=model.model_type,
        parameters=model.parameters,
        license=plan.inputs.request.recipe.license or source.license,
        is_quantized=bool(model.packed),
        weights=[
            File(path=file.name, size=file.size, sha256=sha256)
            for file, sha256 in zip(source.weights, digests, strict=True)
        ],
        side_files=[file_record(name, blob) for name, blob in source.side_files.items()],
        dropped_files=[Dropped(name=name, reason="no runtime needs it") for name in source.unused_files],
        dropped_tensors=[Dropped(name=name, reason=why) for name, why in plan.dropped_tensors.items()],
    )


def _coverage(built: JobGraph, tokens: Tokens) -> Coverage | None:
    if built.draft.model.experts == 1 or tokens.corpus not in built.statistics:
        return None
    merged = built.statistics[tokens.corpus].merged
    seen = {module: count for ref in merged for module, count in built.draft.read(ref, Merged).tokens.items()}
    experts = (spec for spec in built.draft.model.tensors if spec.expert is not None and spec.is_reached)
    routed = [seen.get(spec.module, 0) for spec in experts if spec.name.endswith("down_proj.weight")]
    return Coverage(
        experts=len(routed), reached=sum(count > 0 for count in routed), fewest_tokens=min(routed)
    )


def data_record(built: JobGraph, tokens: Tokens) -> DataRecord:
    assert tokens.windows is not None
    ids, corpus = tokens.windows.array(), tokens.corpus
    return DataRecord(
        origin="files" if corpus.files else "model-written",
        files=[file_record(file.name, file) for file in corpus.files],
        tokens=ids.size,
        window_tokens=corpus.width,
        tokens_sha256=sha256_hex(ids.tobytes()),
        special_tokens_parsed=built.draft.recipe.parse_special or all(corpus.has_chats),
        tokens_by_file=[count * corpus.width for count in tokens.windows.by_text] or None,
        coverage=_coverage(built, tokens),
    )


def measurement(built: JobGraph, name: str) -> Measurement:
    variant = built.exports[name].variant if name in built.exports else None
    method = _METHOD.format(
        decoder=(variant.container if variant else Gguf()).decoder,
        inputs="The rounding of activations is simulated. " if variant and variant.rounds_activations else "",
    )
    return Measurement(**built.draft.read(built.quality[name], Quality).model_dump(), method=method)


def tool_versions() -> dict[str, str]:
    return {"python": platform.python_version(), **{tool: version(tool) for tool in _TOOLS}}


def content_id(
    name: str,
    source: SourceRecord,
    files: list[File],
    data: list[DataRecord | None],
    device: str,
    *claims: Any,
) -> str:
    """The same inputs and files give the same id, whichever job or version of quantfleet makes them.

    So this names its fields one by one: changing it would make every unchanged release look new.
    """
    everything = [(file.path, file.sha256) for file in [*source.weights, *source.side_files, *files]]
    tokens = [record and record.tokens_sha256 for record in data]
    return fingerprint([name, source.id, source.revision, everything, tokens, device, *claims])[:16]


def release_id(manifest: Manifest) -> str:
    """A regression depends on what `latest` names today, so it does not count."""
    variants = manifest.variants
    files = [file for variant in variants for file in [*variant.files, *variant.side_files]]
    data = [manifest.evaluation, *(variant.calibration for variant in variants)]
    # A release never changes, so other verdicts or other words on its card make another release.
    judged = [[check for check in each.checks if check.name != "regression"] for each in variants]
    verdicts = [[(c.name, c.status, c.required) for c in checks] for checks in judged]
    words = [manifest.description, manifest.source.license, manifest.recipe.get("vllm")]
    return content_id(manifest.name, manifest.source, files, data, manifest.device, verdicts, words)


def portable_recipe(request: Request) -> dict[str, Any]:
    """It rebuilds the release from a folder that holds its inputs, and names no place of the user's."""
    source, names = request.source, dict[str, str]()

    def portable(path: str) -> str:
        name = path if is_on_hub(path) else posixpath.basename(path)
        return names.setdefault(path, f"{len(names) + 1}/{name}" if name in names.values() else name)

    model = f"{source.id}@{source.revision}" if source.revision else f"./{source.id}"
    model += f"/{source.weights[0].name}" if source.gguf_metadata and source.revision else ""
    recipe = map_paths(request.recipe, portable).model_copy(update={"model": model, "name": request.name})
    return _without_empty_lists(recipe.model_dump(mode="json", exclude_none=True))


def _without_empty_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_empty_lists(item) for key, item in value.items() if item != []}
    return [_without_empty_lists(item) for item in value] if isinstance(value, list) else value


def manifest_without_id(
    plan: Plan,
    job: str,
    device: str,
    source: SourceRecord,
    variants: list[VariantRecord],
    evaluation: DataRecord | None,
) -> Manifest:
    request = plan.inputs.request
    return Manifest(
        name=request.name,
        id="",
        job=job,
        created=now(),
        tools=tool_versions(),
        device=device,
        source=source,
        recipe=(recipe := portable_recipe(request)),
        recipe_sha256=fingerprint(recipe),
        evaluation=evaluation,
        variants=variants,
        files=[file for file in source.side_files if LICENCE.fullmatch(file.path)],
        warnings=plan.warnings,
        description=request.recipe.description,
    )
