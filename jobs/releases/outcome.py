"""A publication as a job's result."""

from collections.abc import Sequence
from itertools import zip_longest

from cluster.store import Store
from jobs.releases.diff import earlier_qualities
from jobs.releases.layout import release_folder
from jobs.releases.manifest import DataRecord, File, Manifest, Measurement, text_names
from jobs.releases.publish import Publication
from jobs.running.results import REFUSED, JobResult, TextSummary, VariantSummary


def text_summaries(
    records: list[DataRecord], qualities: list[Measurement], earlier: Sequence[Measurement | None] = ()
) -> list[TextSummary]:
    return [
        TextSummary(
            name=name,
            tokens=record.tokens,
            window_tokens=record.window_tokens,
            kl_mean=quality.kl_mean,
            kl_mean_error=quality.kl_mean_error,
            top_token_agreement=quality.top_token_agreement,
            kl_change=quality.kl_mean - old.kl_mean if old else None,
        )
        for name, record, quality, old in zip_longest(text_names(records), records, qualities, earlier)
        if name and record and quality
    ]


def variant_summary(
    name: str, files: list[File], bits: float, texts: list[TextSummary], folder: str
) -> VariantSummary:
    return VariantSummary(
        name=name,
        size=sum(file.size for file in files),
        bits_per_weight=bits,
        kl_mean=texts[0].kl_mean if texts else None,
        kl_mean_error=texts[0].kl_mean_error if texts else None,
        top_token_agreement=texts[0].top_token_agreement if texts else None,
        kl_change=texts[0].kl_change if texts else None,
        files=[folder + file.path for file in files],
        texts=texts,
    )


def variant_summaries(manifest: Manifest, uri: str, previous: Manifest | None = None) -> list[VariantSummary]:
    sizes = {variant.name: variant.size for variant in previous.variants} if previous else {}
    summaries = []
    for new in manifest.variants:
        earlier = earlier_qualities(previous, manifest, new.name)
        texts = text_summaries(manifest.evaluations, new.qualities, earlier)
        summary = variant_summary(new.name, new.files, new.bits_per_weight, texts, f"{uri}/")
        more = {
            "size_change": new.size - sizes[new.name] if new.name in sizes else None,
            "gates": {check.name: check.status for check in new.checks},
            "shared_files": [f"{uri}/{file.path}" for file in new.shared_files],
        }
        summaries.append(summary.model_copy(update=more))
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
