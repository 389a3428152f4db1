"""Fills in a manifest or a report from a plan and the results of its graph."""

from cluster.blobs import Blob
from cluster.outputs import Ref
from jobs.graphs.exports import Exported
from jobs.graphs.job import JobGraph
from jobs.planner.request import DataFile
from jobs.planner.variants import PlannedVariant
from jobs.recipes.checks import Vllm
from jobs.releases import gates, records
from jobs.releases.manifest import (
    SKIPPED,
    DataRecord,
    File,
    Manifest,
    Measurement,
    Provenance,
    Report,
    VariantRecord,
    text_names,
)
from jobs.releases.picture_gate import with_pictures
from jobs.releases.records import data_record, file_record, measurements, tensor_records
from jobs.releases.runtime_gates import judge_runtime
from workers.stages.export import Outcomes
from workers.stages.export_imatrix import ImatrixFiles
from workers.stages.replies import Opinions
from workers.stages.structure import Problems


def _files(built: JobGraph, variant: PlannedVariant, files: dict[str, Ref | Blob]) -> list[File]:
    described = []
    for name, file in files.items():
        blob = file if isinstance(file, Blob) else built.draft.read(file, Blob)
        described.append(file_record(f"{variant.name}/{name}", blob))
    return described


def _calibration(built: JobGraph, variant: PlannedVariant) -> DataRecord | None:
    if isinstance(data := variant.statistics, DataFile):
        return DataRecord(origin="imatrix-file", files=[file_record(data.name, data)])
    return data_record(built, built.calibration[data]) if data else None


def _checks(built: JobGraph, variant: PlannedVariant, qualities: dict[str, Measurement]) -> gates.Judged:
    model = built.draft.model
    evidence, limits = built.evidence[variant.name], gates.limits_for(variant.gates, variant.matrix_bits)
    opinions = built.draft.read(evidence.opinions, Opinions).replies if evidence and evidence.opinions else []
    tokenizer, vllm = model.tokenizer if model.can_run else None, built.draft.recipe.vllm or Vllm()
    in_runtime, runtime = judge_runtime(variant, evidence, opinions, tokenizer, limits, vllm)
    if built.draft.plan.has_projector(variant):
        in_runtime, runtime = with_pictures(in_runtime, runtime, evidence)
    inspected = [built.draft.read(ref, Problems) for ref in built.structure[variant.name]]
    problems = [problem for file in inspected for problem in file.problems]
    unmeasured = f"{SKIPPED} evaluation." if built.evaluations else "eval_tokens is 0."
    unmeasured = unmeasured if model.can_run or built.draft.plan.llama_cpp else str(model.runnable)
    checks = [
        gates.structure_check(problems),
        gates.size_check(variant.size, variant.gates, variant.target.size if variant.target else None),
        *gates.quality_checks(qualities, unmeasured, variant.gates, limits),
        *in_runtime,
    ]
    return gates.as_the_recipe_says(checks, variant.gates), runtime


def _variant_record(built: JobGraph, export: Exported, texts: list[str]) -> VariantRecord:
    variant, settings = export.variant, export.variant.settings
    qualities = measurements(built, variant.name)
    checks, runtime = _checks(built, variant, dict(zip(texts, qualities, strict=False)))
    exported = [built.draft.read(ref, Outcomes) for ref in export.files.values()]
    outcomes = {name: outcome for file in exported for name, outcome in file.outcomes.items()}
    return VariantRecord(
        name=variant.name,
        type=settings.type,
        container=variant.container.name,
        method=variant.method.name,
        calibration=_calibration(built, variant),
        size=variant.size,
        bits_per_weight=variant.bits_per_weight,
        files=_files(built, variant, dict(export.files)),
        side_files=_files(built, variant, export.side_files),
        shared_files=[file_record(n, built.draft.read(ref, Blob)) for n, ref in export.shared_files.items()],
        group_size=settings.group_columns if settings.has_groups and not variant.target else None,
        kv_cache="fp8" if settings.scales_cache else None,
        hardware=variant.hardware,
        target_size=variant.target.size if variant.target else None,
        quality=qualities[0] if qualities else None,
        further_qualities=qualities[1:],
        runtime=runtime,
        checks=checks,
        tensors=tensor_records(built.draft.model, variant, outcomes),
    )


def _provenance(built: JobGraph, job: str) -> Provenance:
    digests = [file.sha256 for file in built.source_files]
    return records.provenance(built.draft.plan, job, built.draft.device, digests, built.converted)


def describe_report(built: JobGraph, job: str) -> Report:
    """Of an eval job, which has text to evaluate on, or else of an imatrix job."""
    candidate, qualities = built.draft.inputs.request.candidate, []
    if texts := built.evaluations:
        qualities = measurements(built, candidate[0].name)
        files = [file_record(f.name, read) for f, read in zip(candidate, built.candidate_files, strict=True)]
    else:
        texts = list(built.calibration.values())
        made = built.draft.read(built.files[0], ImatrixFiles)
        files = [file_record("imatrix.gguf", made.gguf), file_record("imatrix.dat", made.legacy)]
    data = [data_record(built, tokens) for tokens in texts]
    report = Report(
        **dict(_provenance(built, job)),
        data=data[0],
        files=files,
        quality=qualities[0] if qualities else None,
        further_evaluations=data[1:],
        further_qualities=qualities[1:],
        warnings=built.draft.plan.warnings,
    )
    plain = records.content_id(report, files, [*data])
    has_own_window = qualities and built.draft.recipe.eval_window_tokens
    return report.model_copy(update={"id": records.windowed_id(plain, data[0]) if has_own_window else plain})


def describe_release(built: JobGraph, job: str) -> Manifest:
    texts = [data_record(built, tokens) for tokens in built.evaluations]
    variants = [_variant_record(built, export, text_names(texts)) for export in built.exports.values()]
    manifest = records.manifest_without_id(built.draft.plan, _provenance(built, job), variants, texts)
    return manifest.model_copy(update={"id": records.release_id(manifest)})


def with_regressions(
    built: JobGraph, manifest: Manifest, previous: Manifest | None
) -> tuple[Manifest, list[str]]:
    """Return the manifest with each comparison that does not refuse it, and the reasons of those that do.

    They depend on what `latest` names today, so they stay out of the id, and refusals go in the status.
    """
    if previous and previous.id == manifest.id:
        return manifest, []
    variants, refusals = [], []
    for record, planned in zip(manifest.variants, built.variants, strict=True):
        compared = gates.regression_check(record, manifest, previous, planned.gates)
        (check,) = gates.as_the_recipe_says([compared], planned.gates)
        if check.refuses:
            refusals.append(check.refusal(record.name))
        else:
            record = record.model_copy(update={"checks": [*record.checks, check]})
        variants.append(record)
    return manifest.model_copy(update={"variants": variants}), refusals
