"""Fills in the parts of manifests, reports and dry runs: source, data, tensors, recipe and id."""

import platform
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.metadata import distributions
from itertools import islice
from typing import Any

from cluster.blobs import Blob
from cluster.documents import fingerprint, now, sha256_hex
from jobs.graphs.job import JobGraph
from jobs.graphs.tokens import Tokens
from jobs.planner.conversion import Conversion
from jobs.planner.corpus import Purpose
from jobs.planner.llama_cpp import LlamaCppCorpus
from jobs.planner.plan import Plan
from jobs.planner.request import DataFile, Request
from jobs.planner.variants import PlannedVariant
from jobs.policy.methods import METHODS
from jobs.recipes.files import map_paths
from jobs.releases.manifest import (
    AdapterRecord,
    ConversionRecord,
    Coverage,
    DataRecord,
    Dropped,
    File,
    Manifest,
    Measurement,
    Provenance,
    SourceRecord,
    TensorRecord,
    VariantRecord,
)
from workers.containers.base import Slot
from workers.containers.gguf.container import Gguf
from workers.encodings import Outcome
from workers.model.model import Model
from workers.runtimes.conversion_script import SCRIPT_NAME
from workers.sources.adapter import ADAPTER_CONFIG
from workers.sources.files import is_on_hub
from workers.sources.resolve import LICENCE
from workers.stages.collect import Merged
from workers.stages.convert import CONVERTED_NAME, Converted
from workers.stages.evaluate import Quality
from workers.tensors import TensorEntry, TensorFile, TensorInfo, stored_bytes

_TOOLS = ("quantfleet", "torch", "transformers", "tokenizers", "gguf", "numba", "numpy", "scipy", "ray")
_METHOD = (
    "The files, decoded by {decoder}, against the source, both run by transformers in float32. {inputs}"
    "KL is over the whole vocabulary, on the second half of each window, as llama-perplexity scores it."
)
_METHOD_OF_LLAMA_CPP = (
    "The files against the source's GGUF, both run by {program} on CPUs. It keeps the source's "
    "log-probabilities in 16 bits, down to -16, and scores the second half of each window."
)
_LAST_OF_AN_EXPERT = re.compile(r"down_proj\.weight$|ffn_down_exps\.weight\[")


def file_record(path: str, content: Blob | DataFile | TensorFile) -> File:
    return File(path=path, size=content.size, sha256=content.sha256)


def _quantized_as(parts: Iterable[TensorEntry]) -> str:
    """From the type of a matrix's codes, which are the largest of its parts."""
    codes, *others = (entry.type for entry in sorted(parts, key=lambda entry: -entry.size))
    if codes == "U8":
        return "NVFP4" if "F8_E4M3" in others else "MXFP4"
    return {"I32": "INT4", "F8_E4M3": "FP8", "F8_E5M2": "FP8"}.get(codes, codes)


def _conversion_record(conversion: Conversion, converted: Converted) -> ConversionRecord:
    return ConversionRecord(
        reason=conversion.reason,
        script=SCRIPT_NAME,
        script_sha256=conversion.script_sha256,
        tools=converted.versions,
        result=file_record(CONVERTED_NAME, converted),
    )


def _source_record(plan: Plan, digests: Sequence[str], converted: Converted | None) -> SourceRecord:
    """`digests` are of the weights files."""
    model, source, lora = plan.original, plan.original.source, plan.original.source.adapter
    packed = model.packed or plan.model.packed
    weights = zip(source.weights, digests, strict=True)
    return SourceRecord(
        kind=source.kind,
        id=source.id,
        revision=source.revision,
        architecture=model.model_type,
        parameters=plan.model.parameters,
        license=plan.inputs.request.recipe.license or source.license,
        is_quantized=bool(packed),
        quantized_as=sorted({_quantized_as(parts.values()) for parts in packed.values()}),
        conversion=_conversion_record(plan.conversion, converted) if plan.conversion and converted else None,
        adapter=AdapterRecord(config=file_record(ADAPTER_CONFIG, lora.config), base=lora.base)
        if lora
        else None,
        weights=[File(path=file.name, size=file.size, sha256=sha256) for file, sha256 in weights],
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
    routed = [seen.get(spec.module, 0) for spec in experts if _LAST_OF_AN_EXPERT.search(spec.name)]
    if not routed:
        return None
    return Coverage(experts=len(routed), reached=sum(n > 0 for n in routed), fewest_tokens=min(routed))


def _program(built: JobGraph, purpose: Purpose) -> str | None:
    program, llama_cpp = (
        "llama-imatrix" if purpose == "calibration" else "llama-perplexity",
        built.draft.plan.llama_cpp,
    )
    return f"{program} of llama.cpp {llama_cpp.runtime.version}" if llama_cpp else None


def data_record(built: JobGraph, tokens: Tokens) -> DataRecord:
    assert tokens.windows is not None
    ids, corpus = tokens.windows.array(), tokens.corpus
    parsed = built.draft.recipe.parse_special or all(corpus.has_chats)
    return DataRecord(
        origin="files" if corpus.files else "model-written",
        files=[file_record(file.name, file) for file in corpus.files],
        tokens=ids.size,
        window_tokens=corpus.width,
        tokens_sha256=sha256_hex(ids.tobytes()),
        special_tokens_parsed=corpus.parse_special if isinstance(corpus, LlamaCppCorpus) else parsed,
        tokens_by_file=[count * corpus.width for count in tokens.windows.by_text] or None,
        coverage=_coverage(built, tokens),
        read_by=_program(built, corpus.purpose),
    )


def measurements(built: JobGraph, name: str) -> list[Measurement]:
    """One for each evaluation text, or none if it was not measured."""
    variant = built.exports[name].variant if name in built.exports else None
    choices = [tensor.choice for tensor in variant.tensors.values()] if variant else []
    rounded = ["activations"] * any(choice.activations for choice in choices)
    rounded += ["the KV cache"] * any(choice.scales_cache for choice in choices)
    method = _METHOD.format(
        decoder=(variant.container if variant else Gguf()).decoder,
        inputs=f"The rounding of {' and '.join(rounded)} is simulated. " if rounded else "",
    )
    if program := _program(built, "evaluation"):
        method = _METHOD_OF_LLAMA_CPP.format(program=program)
    found = (built.draft.read(refs[name], Quality) for refs in built.qualities if name in refs)
    return [Measurement(**quality.model_dump(), method=method) for quality in found]


def plain_record(tensor: TensorInfo, rule: str, source_name: str | None = None) -> TensorRecord:
    """Of a tensor that no solver touched."""
    name, kind, shape = tensor
    size = stored_bytes(kind, shape)
    return TensorRecord(
        name=name,
        source_name=source_name,
        shape=shape,
        type=kind,
        size=size,
        rule=rule,
        method=None,
        fallbacks=(),
    )


def _notes(stack: Sequence[Slot], outcomes: Mapping[str, Outcome]) -> Iterator[str]:
    experts: dict[str, list[str]] = {}
    for slot in stack if outcomes else ():
        for note in outcomes[slot.key].notes if slot.key in outcomes else ():
            experts.setdefault(note, []).append(str(slot.spec.expert))
    for note, numbers in experts.items():
        yield f"expert{'s' * (len(numbers) > 1)} {', '.join(numbers)}: {note}" if len(stack) > 1 else note


def tensor_records(
    model: Model, variant: PlannedVariant, outcomes: Mapping[str, Outcome]
) -> list[TensorRecord]:
    """In safetensors, a record covers all the tensors that stand for a matrix. In GGUF, all its experts."""
    folded, records = {module for fold in variant.folds for module in fold.consumers}, []
    for name, stack in variant.tensor_map.stacks.items():
        first = variant.tensors[name]
        met = (outcomes.get(slot.key) for slot in (stack if outcomes else stack[:1]))
        solvers = Counter(METHODS[each.method] if each and each.method else first.solver for each in met)
        solver = solvers.most_common(1)[0][0]
        records.append(
            TensorRecord(
                name=name,
                source_name=model.source_name(first.spec),
                shape=variant.tensor_map.shape(name),
                type=first.type,
                size=variant.layout.sizes[name],
                rule=first.choice.rule,
                method=solver.folding(first.spec.module in folded).name if solver else None,
                fallbacks=(*first.choice.fallbacks, *_notes(stack, outcomes)),
            )
        )
    return records + [plain_record(*extra) for extra in variant.layout.extras.items()]


def provenance(
    plan: Plan, job: str, device: str, digests: Sequence[str], converted: Converted | None = None
) -> Provenance:
    """Its id is left empty, since that is a hash of the finished document."""
    installed = {tool: found.version for tool in _TOOLS for found in islice(distributions(name=tool), 1)}
    tools = {"python": platform.python_version(), **installed}
    tools |= {"llama.cpp": plan.llama_cpp.runtime.version} if plan.llama_cpp else {}
    name, source = plan.inputs.request.name, _source_record(plan, digests, converted)
    return Provenance(name=name, id="", job=job, created=now(), tools=tools, device=device, source=source)


def content_id(made: Provenance, files: list[File], data: list[DataRecord | None], *claims: Any) -> str:
    """The same inputs and files give the same id, whichever job or version of quantfleet makes them.

    So this names its fields one by one: changing it would make every unchanged release look new.
    """
    source = made.source
    everything = [(file.path, file.sha256) for file in [*source.weights, *source.side_files, *files]]
    tokens = [record and record.tokens_sha256 for record in data]
    return fingerprint([made.name, source.id, source.revision, everything, tokens, made.device, *claims])[:16]


def release_id(manifest: Manifest) -> str:
    """A regression depends on what `latest` names today, so it does not count."""
    variants = manifest.variants
    files = [file for variant in variants for file in variant.all_files]
    data = [
        manifest.evaluation,
        *(variant.calibration for variant in variants),
        *manifest.further_evaluations,
    ]
    # A release never changes, so other verdicts or other words on its card make another release.
    judged = [[check for check in each.checks if check.name != "regression"] for each in variants]
    verdicts = [[(c.name, c.status, c.required) for c in checks] for checks in judged]
    words = [manifest.description, manifest.source.license, manifest.recipe.get("vllm")]
    plain = content_id(manifest, files, data, verdicts, words)
    return windowed_id(plain, manifest.evaluation) if "eval_window_tokens" in manifest.recipe else plain


def windowed_id(plain: str, evaluation: DataRecord | None) -> str:
    """The digest of tokens is the same however they are cut into windows, and the figures are not."""
    return fingerprint([plain, evaluation.window_tokens])[:16] if evaluation else plain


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
    plan: Plan, origin: Provenance, variants: list[VariantRecord], evaluations: list[DataRecord]
) -> Manifest:
    request = plan.inputs.request
    licences = [file for file in origin.source.side_files if LICENCE.fullmatch(file.path)]
    shared = {file.path: file for variant in variants for file in variant.shared_files}
    return Manifest(
        **dict(origin),
        recipe=(recipe := portable_recipe(request)),
        recipe_sha256=fingerprint(recipe),
        evaluation=evaluations[0] if evaluations else None,
        further_evaluations=evaluations[1:],
        variants=variants,
        files=[*licences, *shared.values()],
        warnings=plan.warnings,
        description=request.recipe.description,
    )
