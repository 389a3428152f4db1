"""A nightly's summary: as JSON, as one page of Markdown, and as a message to a webhook."""

import html
import logging
import os
from collections import Counter
from collections.abc import Sequence

import httpx2

from cluster.documents import Document
from cluster.sizes import format_size
from jobs.releases.markdown import bullets, code, page, section, shortened, table, text
from jobs.running.results import NightlyEntry, VariantSummary

_STATUSES = ("failed", "refused", "built", "unchanged")  # What needs attention comes first.
_WEBHOOK_SECONDS = 10
_MAX_MESSAGE_LINES = 40


class NightlySummary(Document):
    job: str
    models: list[NightlyEntry]

    @property
    def headline(self) -> str:
        counts = Counter[str](entry.status for entry in self.models)
        return f"Nightly {self.job}: " + ", ".join(f"{counts[s]} {s}" for s in _STATUSES if counts[s])

    @property
    def by_urgency(self) -> list[NightlyEntry]:
        return sorted(self.models, key=lambda entry: _STATUSES.index(entry.status))


def size_change(change: int) -> str:
    return f"{'+' if change > 0 else '-'}{format_size(abs(change))}" if change else "same"


def kl_change(change: float) -> str:
    return f"{change:+.5f}" if change else "same"


def figures(variant: VariantSummary) -> tuple[str, str, str, str]:
    size = format_size(variant.size)
    grown = "new" if variant.size_change is None else size_change(variant.size_change)
    if variant.kl_mean is None:
        return size, grown, "not measured", "none"
    unknown = "new" if variant.size_change is None else "not comparable"
    worse = unknown if variant.kl_change is None else kl_change(variant.kl_change)
    return size, grown, f"{variant.kl_mean:.5f}", worse


def figures_by_text(variants: Sequence[VariantSummary]) -> list[list[str]]:
    """No rows for a variant with one text: its own figures say it all."""
    return [
        [
            variant.name,
            each.name,
            f"{each.kl_mean:.5f} ± {each.kl_mean_error:.5f}",
            "none" if each.kl_change is None else kl_change(each.kl_change),
            f"{each.top_token_agreement:.1%}",
        ]
        for variant in variants
        if len(variant.texts) > 1
        for each in variant.texts
    ]


def _gist(error: str) -> str:
    """Of a traceback, only the last line. The rest is in summary.json."""
    return shortened(error.strip().splitlines()[-1] if error.startswith("Traceback") else error, 600)


def summary_page(summary: NightlySummary) -> str:
    entries = summary.by_urgency
    models = (
        [e.name, e.status, code((e.release or "").rpartition("/")[2]), code(e.previous or "")]
        for e in entries
    )
    variants = [[e.name, v.name, *figures(v)] for e in entries for v in e.variants]
    variants += [
        [e.name, name, "none", "dropped", "none", "none"] for e in entries for name in e.dropped_variants
    ]
    texts = ([e.name, *row] for e in entries for row in figures_by_text(e.variants))
    return page(
        f"# {text(summary.headline)}",
        table(["Model", "Status", "Release", "Compared with"], models),
        section("## Failed or refused", bullets(f"{e.name}: {_gist(e.error)}" for e in entries if e.error)),
        section("## Variants", table(["Model", "Variant", ">Size", ">Change", ">KL", ">Change"], variants)),
        section("## On each text", table(["Model", "Variant", "Text", ">KL", ">Change", ">Same top"], texts)),
        section("## Warnings", bullets(f"{e.name}: {warning}" for e in entries for warning in e.warnings)),
    )


def _message(summary: NightlySummary) -> str:
    lines = []
    for entry in summary.by_urgency:
        if entry.status != "unchanged":
            lines.append(f"{entry.name}: {entry.status}" + (f". {_gist(entry.error)}" if entry.error else ""))
            lines += ["    {}: {} ({}), KL {} ({})".format(v.name, *figures(v)) for v in entry.variants]
            lines += [f"    {name}: no longer in `latest`" for name in entry.dropped_variants]
    shown = lines[:_MAX_MESSAGE_LINES] + (["…"] if lines[_MAX_MESSAGE_LINES:] else [])
    return html.escape("\n".join([summary.headline, *shown]), quote=False)  # Slack reads <...> as a command.


def notify(summary: NightlySummary) -> list[str]:
    """Post to QUANTFLEET_WEBHOOK, if set, and return warnings. The URL is a secret, so none quotes it."""
    if not (url := os.environ.get("QUANTFLEET_WEBHOOK", "").strip()):
        return []
    body = {"text": _message(summary), "summary": summary.model_dump(mode="json")}
    logging.getLogger("httpx2").setLevel(logging.WARNING)  # Below this, it logs each request's URL.
    try:
        response = httpx2.post(url, json=body, timeout=_WEBHOOK_SECONDS)
    except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, OSError) as error:
        cause = type(error).__name__
    else:
        if response.is_success:
            return []
        cause = f"HTTP {response.status_code}"
    return [
        f"The summary did not reach the webhook ({cause}). Check QUANTFLEET_WEBHOOK where the driver runs."
    ]
