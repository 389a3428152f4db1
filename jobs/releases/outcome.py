"""A publication as a job's result."""

from cluster.store import Store
from jobs.releases.diff import same_evaluation
from jobs.releases.layout import release_folder
from jobs.releases.manifest import File, Manifest, Measurement
from jobs.releases.publish import Publication
from jobs.running.results import REFUSED, JobResult, VariantSummary


def variant_summary(
    name: str, files: list[File], bits: float, quality: Measurement | None, folder: str
) -> VariantSummary:
    return VariantSummary(
        name=name,
        size=sum(file.size for file in files),
        bits_per_weight=bits,
        kl_mean=quality.kl_mean if quality else None,
        kl_mean_error=quality.kl_mean_error if quality else None,
        top_token_agreement=quality.top_token_agreement if quality else None,
        files=[folder + file.path for file in files],
    )


def variant_summaries(manifest: Manifest, uri: str, previous: Manifest | None = None) -> list[VariantSummary]:
    earlier = {variant.name: variant for variant in previous.variants} if previous else {}
    is_comparable = previous is not None and same_evaluation(previous, manifest)
    summaries = []
    for new in manifest.variants:
        changes: dict[str, float] = {}
        if old := earlier.get(new.name):
            changes["size_change"] = new.size - old.size
            if is_comparable and old.quality and new.quality:
                changes["kl_change"] = new.quality.kl_mean - old.quality.kl_mean
        summary = variant_summary(new.name, new.files, new.bits_per_weight, new.quality, f"{uri}/")
        gates = {check.name: check.status for check in new.checks}
        shared = [f"{uri}/{file.path}" for file in new.shared_files]
        summaries.append(summary.model_copy(update={**changes, "gates": gates, "shared_files": shared}))
    return summaries


def job_result(store: Store, job: str, publication: Publication) -> JobResult:
    manifest, previous, refusals = publication.manifest, publication.previous, publication.refusals
    uri = store.locate(release_folder(manifest.name, manifest.id))
    heading = f"{manifest.name}@{manifest.id} was refused, and `latest` did not move:"
    return JobResult(
        job=job,
        status="refused" if refusals else "succeeded",
        release=uri,
        previous=previous.id if previous else None,
        changed=publication.changed,
        is_new=publication.is_new,
        variants=variant_summaries(manifest, uri, previous),
        dropped_variants=publication.dropped_variants,
        warnings=publication.warnings,
        error="\n  ".join([heading, *refusals]) if refusals else None,
        exit_code=REFUSED if refusals else 0,
    )
