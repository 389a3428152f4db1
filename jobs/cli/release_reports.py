"""Releases and their differences as tables."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from cluster.sizes import format_size
from jobs.cli.output import print_table, printable
from jobs.cli.reports import print_variants, print_warnings
from jobs.releases.cards.phrases import data_phrase, source_phrase
from jobs.releases.cards.tensors import name_patterns
from jobs.releases.catalog import Listing, Release
from jobs.releases.diff import Diff, VariantChange
from jobs.releases.markdown import one_line, shortened
from jobs.releases.outcome import variant_summaries
from jobs.running.summary import kl_change, size_change

N = TypeVar("N", int, float)


@contextmanager
def byte_progress(title: str) -> Iterator[Callable[[int, int], None]]:
    columns = (title, BarColumn(), DownloadColumn(binary_units=True), TimeRemainingColumn())
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bars:
        bar = bars.add_task(title, total=None)
        yield lambda done, total: bars.update(bar, completed=done, total=total)


def print_listings(rows: list[Listing]) -> None:
    print_table(
        ["name", "id", "created (UTC)", "status", ">size", "variants"],
        (
            [
                row.name,
                row.id,
                f"{row.created:%Y-%m-%d %H:%M}" if row.created else "-",
                ", ".join(row.states) or "-",
                format_size(row.size) if row.created else "-",
                ", ".join(row.variants),
            ]
            for row in rows
        ),
    )


def print_release(release: Release, row: Listing) -> None:
    manifest = release.manifest
    lines = [
        release.label + (f" ({', '.join(row.states)})" if row.states else ""),
        *release.cautions,
        *([manifest.description] if manifest.description else []),
        f"Source: {source_phrase(manifest)}, {manifest.source.parameters:,} parameters",
        f"Built: {manifest.created:%Y-%m-%d %H:%M} UTC on {manifest.device}, by job {manifest.job}",
        f"Evaluation: {data_phrase(manifest.evaluation)}",
        f"Folder: {row.release}",
    ]
    print("\n".join(map(one_line, lines)), end="\n\n")
    print_variants(variant_summaries(manifest, row.release), row.release)
    print()
    print_table(
        ["variant", "check", "result", "detail"],
        ([v.name, c.name, c.status, one_line(c.detail)] for v in manifest.variants for c in v.checks),
    )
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
    return [
        variant.name,
        state,
        sizes,
        grown,
        _from_to(variant.old_kl, variant.new_kl, "{:.5f}".format),
        worse,
    ]


def print_diff(changes: Diff) -> None:
    print(printable(f"From {changes.old} to {changes.new}"), end="\n\n")
    if changes.inputs:
        print_table(
            ["input", "old", "new"], ([c.input, _brief(c.old), _brief(c.new)] for c in changes.inputs)
        )
    else:
        print("No input changed.")
    print()
    print_table(
        ["variant", "weights", ">size", ">change", ">KL", ">change"],
        (_variant_row(variant, changes.same_evaluation) for variant in changes.variants),
    )
    retyped = [
        [variant.name, c.old or "-", c.new or "-", len(c.tensors), ", ".join(name_patterns(c.tensors))]
        for variant in changes.variants
        for c in variant.types
    ]
    if retyped:
        print()
        print_table(["variant", "old type", "new type", ">tensors", "names"], retyped)
