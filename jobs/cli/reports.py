"""Plans, results, releases and their differences, as tables."""

import re
from collections.abc import Callable, Sequence
from typing import TypeVar

from cluster.sizes import format_size
from jobs.cli.output import print_table, print_warnings, printable
from jobs.releases.cards.phrases import data_phrase, source_phrase
from jobs.releases.cards.tensors import name_patterns
from jobs.releases.catalog import Listing, Release
from jobs.releases.diff import Diff, VariantChange
from jobs.releases.markdown import one_line, shortened
from jobs.releases.outcome import variant_summaries
from jobs.running.results import JobResult, VariantSummary
from jobs.running.summary import NightlySummary, figures, figures_by_text, kl_change, size_change

N = TypeVar("N", int, float)
_GATES = ("gates passed", "failed", "not run")
_BY_TEXT = ("variant", "text", ">KL", ">change", ">same top")


def print_variants(variants: Sequence[VariantSummary], folder: str) -> None:
    rows = []
    for variant in variants:
        kl = (
            "not measured"
            if variant.kl_mean is None
            else f"{variant.kl_mean:.5f} ± {variant.kl_mean_error:.5f}"
        )
        same_top = "-" if variant.top_token_agreement is None else f"{variant.top_token_agreement:.1%}"
        size, bits = format_size(variant.size), f"{variant.bits_per_weight:.2f}"
        rows.append([variant.name, size, bits, kl, same_top, variant.files[0].removeprefix(f"{folder}/")])
    print_table(["variant", ">size", ">bits/weight", ">KL", ">same top", "file"], rows)
    for file in dict.fromkeys(file for variant in variants for file in variant.shared_files):
        print(printable(f"shared: {file.removeprefix(f'{folder}/')}"))
    if by_text := figures_by_text(variants):
        print_table(_BY_TEXT, by_text)


def _gates(variant: VariantSummary) -> list[str]:
    statuses = ("passed", "failed", "not run")
    return [", ".join(name for name, its in variant.gates.items() if its == each) or "-" for each in statuses]


def _print_nightly(result: JobResult) -> None:
    summary = NightlySummary(job=str(result.job), models=result.models)
    print(summary.headline)
    rows = ([e.name, e.status, e.release or (e.error or "").split("\n")[0]] for e in result.models)
    print_table(["model", "status", "release, or why not"], rows)
    if variants := [[e.name, v.name, *figures(v), *_gates(v)] for e in result.models for v in e.variants]:
        print_table(["model", "variant", ">size", ">change", ">KL", ">change", *_GATES], variants)
    if by_text := [[entry.name, *row] for entry in result.models for row in figures_by_text(entry.variants)]:
        print_table(["model", *_BY_TEXT], by_text)
    print_warnings([f"{entry.name}: {warning}" for entry in result.models for warning in entry.warnings])


def print_result(result: JobResult) -> None:
    if result.models:
        _print_nightly(result)
    if result.variants:
        print_variants(result.variants, result.release or "")
    if judged := [[variant.name, *_gates(variant)] for variant in result.variants if variant.gates]:
        print_table(["variant", *_GATES], judged)
    for file in result.files:
        print(printable(f"Wrote {file}"))
    if result.release and not result.files:
        note = " (refused)" if result.status == "refused" else " (`latest` did not move)"
        print(printable(f"Release{'' if result.changed else note}: {result.release}"))
    print(f"Tasks: {result.tasks.ran} ran, {result.tasks.cached} cached")
    print_warnings(result.warnings)


def print_listings(listings: list[Listing]) -> None:
    rows = []
    for row in listings:
        created = f"{row.created:%Y-%m-%d %H:%M}" if row.created else "-"
        size = format_size(row.size) if row.created else "-"
        rows.append([row.name, row.id, created, ", ".join(row.states) or "-", size, ", ".join(row.variants)])
    print_table(["name", "id", "created (UTC)", "status", ">size", "variants"], rows)


def print_release(release: Release, row: Listing) -> None:
    manifest = release.manifest
    lines = [
        release.label + (f" ({', '.join(row.states)})" if row.states else ""),
        *release.cautions,
        *([manifest.description] if manifest.description else []),
        f"Source: {source_phrase(manifest)}, {manifest.source.parameters:,} parameters",
        f"Built: {manifest.created:%Y-%m-%d %H:%M} UTC on {manifest.device}, by job {manifest.job}",
        *(
            f"Evaluation: {data_phrase(each)}"
            for each in [manifest.evaluation, *manifest.further_evaluations]
        ),
        f"Folder: {row.release}",
    ]
    print("\n".join(map(one_line, lines)), end="\n\n")
    print_variants(variant_summaries(manifest, row.release), row.release)
    print()
    checks = ([v.name, c.name, c.status, one_line(c.detail)] for v in manifest.variants for c in v.checks)
    print_table(["variant", "check", "result", "detail"], checks)
    print_warnings(manifest.warnings)


def _brief(value: str | None) -> str:
    is_digest = value is not None and re.fullmatch(r"[0-9a-f]{40,64}", value)
    return "-" if value is None else value[:12] if is_digest else shortened(one_line(value), 60)


def _from_to(old: N | None, new: N | None, show: Callable[[N], str]) -> str:
    return " -> ".join(dict.fromkeys("-" if value is None else show(value) for value in (old, new)))


def _variant_row(variant: VariantChange, same_evaluation: bool) -> list[str]:
    state, grown, worse = "added" if variant.old_size is None else "removed", "-", "-"
    if variant.old_size is not None and variant.new_size is not None:
        state = "same" if variant.same_weights else "changed"
        grown = size_change(variant.new_size - variant.old_size)
    if variant.old_kl is not None and variant.new_kl is not None:
        worse = kl_change(variant.new_kl - variant.old_kl) if same_evaluation else "not comparable"
    sizes = _from_to(variant.old_size, variant.new_size, format_size)
    kls = _from_to(variant.old_kl, variant.new_kl, "{:.5f}".format)
    return [variant.name, state, sizes, grown, kls, worse]


def print_diff(changes: Diff) -> None:
    print(printable(f"From {changes.old} to {changes.new}"), end="\n\n")
    if changes.inputs:
        inputs = ([change.input, _brief(change.old), _brief(change.new)] for change in changes.inputs)
        print_table(["input", "old", "new"], inputs)
    else:
        print("No input changed.")
    print()
    rows = (_variant_row(variant, changes.same_evaluation) for variant in changes.variants)
    print_table(["variant", "weights", ">size", ">change", ">KL", ">change"], rows)
    retyped = [
        [variant.name, c.old or "-", c.new or "-", len(c.tensors), ", ".join(name_patterns(c.tensors))]
        for variant in changes.variants
        for c in variant.types
    ]
    if retyped:
        print()
        print_table(["variant", "old type", "new type", ">tensors", "names"], retyped)
