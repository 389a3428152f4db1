"""Fills in a manifest from a plan and the results of its graph."""

from cluster.blobs import Blob
from cluster.outputs import Ref
from jobs.graphs.exports import Exported
from jobs.graphs.job import JobGraph
from jobs.planner.request import DataFile
from jobs.planner.variants import PlannedVariant
from jobs.recipes.checks import Vllm
from jobs.releases import gates
from jobs.releases.manifest import (
    Check,
    DataRecord,
    File,
    Manifest,
    Measurement,
    RuntimeRecord,
    VariantRecord,
)
from jobs.releases.records import (
    data_record,
    file_record,
    manifest_without_id,
    measurement,
    release_id,
    source_record,
)
from jobs.releases.runtime_gates import judge_runtime
from jobs.releases.tensor_records import tensor_records
from workers.stages.export import Outcomes
from workers.stages.ingest import StoredFile
from workers.stages.replies import Opinions
from workers.stages.structure import Problems


def _files(built: JobGraph, variant: PlannedVariant, files: dict[str, Ref | Blob]) -> list[File]:
    return [
        file_record(
            f"{variant.name}/{name}",
            file if isinstance(file, Blob) else built.draft.read(file, StoredFile).file,
        )
        for name, file in files.items()
    ]


def _calibration(built: JobGraph, variant: PlannedVariant) -> DataRecord | None:
    if isinstance(data := variant.statistics, DataFile):
        return DataRecord(origin="imatrix-file", files=[file_record(data.name, data)])
    return data_record(built, built.calibration[data]) if data else None


def _checks(
    built: JobGraph, variant: PlannedVariant, quality: Measurement | None
) -> tuple[list[Check], RuntimeRecord | None]:
    model = built.draft.model
    evidence, limits = built.evidence[variant.name], gates.limits_for(variant.gates, variant.matrix_bits)
    opinions = built.draft.read(evidence.opinions, Opinions).replies if evidence and evidence.opinions else []
    in_runtime, runtime = judge_runtime(
        variant,
        evidence,
        opinions,
        model.tokenizer if model.can_run else None,
        limits,
        built.draft.recipe.vllm or Vllm(),
    )
    problems = [
        problem
        for ref in built.structure[variant.name]
        for problem in built.draft.read(ref, Problems).problems
    ]
    unmeasured = "The recipe skips evaluation." if built.evaluation else "eval_tokens is 0."
    unmeasured = unmeasured if model.can_run else str(model.runnable)
    checks = [
        gates.structure_check(problems),
        gates.size_check(variant.size, variant.gates, variant.target.size if variant.target else None),
        *gates.quality_checks(quality, unmeasured, variant.gates, limits),
        *in_runtime,
    ]
    return gates.as_the_recipe_says(checks, variant.gates), runtime


def _variant_record(built: JobGraph, export: Exported) -> VariantRecord:
    variant = export.variant
    quality = measurement(built, variant.name) if variant.name in built.quality else None
    checks, runtime = _checks(built, variant, quality)
    outcomes = {
        name: each
        for ref in export.files.values()
        for name, each in built.draft.read(ref, Outcomes).outcomes.items()
    }
    return VariantRecord(
        name=variant.name,
        type=variant.settings.type,
        container=variant.container.name,
        method=variant.method.name,
        calibration=_calibration(built, variant),
        size=variant.size,
        bits_per_weight=variant.bits_per_weight,
        files=_files(built, variant, dict(export.files)),
        side_files=_files(built, variant, export.side_files),
        group_size=variant.settings.group_columns if variant.settings.has_groups else None,
        target_size=variant.target.size if variant.target else None,
        quality=quality,
        runtime=runtime,
        checks=checks,
        tensors=tensor_records(built.draft.model, variant, outcomes),
    )


def describe_release(built: JobGraph, job: str) -> Manifest:
    source = source_record(built.draft.plan, [file.sha256 for file in built.source_files])
    variants = [_variant_record(built, export) for export in built.exports.values()]
    evaluation = data_record(built, built.evaluation) if built.evaluation else None
    manifest = manifest_without_id(built.draft.plan, job, built.draft.device, source, variants, evaluation)
    return manifest.model_copy(update={"id": release_id(manifest)})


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
        (check,) = gates.as_the_recipe_says(
            [gates.regression_check(record, manifest, previous, planned.gates)], planned.gates
        )
        if check.refuses:
            refusals.append(f"{record.name}, regression {check.status}: {check.detail}")
        variants.append(
            record.model_copy(update={"checks": record.checks + ([] if check.refuses else [check])})
        )
    return manifest.model_copy(update={"variants": variants}), refusals
