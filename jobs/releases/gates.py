"""Judges a variant by its measurements. A check that could not run is never shown as passed."""

from collections.abc import Iterable
from typing import NamedTuple

from jobs.recipes.checks import Gates
from jobs.releases.diff import earlier_qualities
from jobs.releases.manifest import (
    SKIPPED,
    Check,
    Manifest,
    Measurement,
    RuntimeRecord,
    VariantRecord,
    text_names,
)


class Limits(NamedTuple):
    max_kl: float
    min_top_token_agreement: float
    max_panel_gap: float


# By the bits of a variant's matrices. They are loose, because sound files of very small models must pass.
_DEFAULTS = {
    8: Limits(0.15, 0.7, 0.3),
    5: Limits(0.5, 0.5, 0.6),
    4: Limits(1.2, 0.35, 1.2),
    2.5: Limits(3.0, 0.1, 2.5),
    0: Limits(6.0, 0.03, 5.0),
}
_DEFAULT_KL_INCREASE = 0.2
_FLAT_PERPLEXITY = 200  # Above this a source has no clear first choices to agree with.
_NOISE = 1e-5
_OF_RUNTIMES = ("runtime", "token_ids", "template", "stops", "panel")

Judged = tuple[list[Check], RuntimeRecord | None]


def limits_for(gates: Gates, bits: float) -> Limits:
    defaults = next(limits for least, limits in _DEFAULTS.items() if bits >= least)
    return defaults._replace(**gates.model_dump(include=set(Limits._fields), exclude_none=True))


def verdict(name: str, is_sound: bool, detail: str) -> Check:
    return Check(name=name, status="passed" if is_sound else "failed", detail=detail)


def not_run(name: str, why: str) -> Check:
    return Check(name=name, status="not run", detail=why)


def runtime_checks(made: Iterable[Check], why_not: str) -> list[Check]:
    """All the checks of a runtime, with those that were not made marked so."""
    found = {check.name: check for check in made}
    return [found.get(name) or not_run(name, why_not) for name in _OF_RUNTIMES]


def as_the_recipe_says(checks: Iterable[Check], gates: Gates) -> list[Check]:
    """Apply the recipe's `skip` and `require`."""
    return [
        not_run(check.name, f"{SKIPPED} it.")
        if check.name in gates.skip
        else check.model_copy(update={"required": check.name in gates.require})
        for check in checks
    ]


def structure_check(problems: list[str]) -> Check:
    sound = "Every planned tensor is there, finite and of a sane size, and there is no other."
    return verdict("structure", not problems, "; ".join(problems[:5]) + "." if problems else sound)


def size_check(size: int, gates: Gates, target: int | None) -> Check:
    if limit := min(filter(None, [gates.max_size, target]), default=None):
        return verdict("size", size <= limit, f"{size:,} bytes, against a limit of {limit:,}.")
    return not_run("size", "The recipe sets no limit.")


def _on_every_text(checks: dict[str, Check], is_named: bool) -> Check:
    """The worst verdict, with the details of the texts that got it."""
    worst = min(checks.values(), key=lambda check: ("failed", "not run", "passed").index(check.status))
    details = (f"On {text}: {check.detail}" for text, check in checks.items() if check.status == worst.status)
    return worst.model_copy(update={"detail": " ".join(details)}) if is_named else worst


def _on_one_text(quality: Measurement, gates: Gates, limits: Limits) -> list[Check]:
    share, least = quality.top_token_agreement, limits.min_top_token_agreement
    detail = f"{share:.1%}, against a limit of {least:.1%}."
    agreement = verdict("top_token_agreement", share >= least, detail)
    if gates.min_top_token_agreement is None and quality.source_perplexity > _FLAT_PERPLEXITY:
        agreement = not_run(agreement.name, "The source predicts this text too poorly for the default limit.")
    kl, most = quality.kl_mean, limits.max_kl
    divergence = verdict("kl", kl <= most, f"{kl:.5f}, against a limit of {most:g}.")
    measured = verdict("evaluation", True, f"Measured at {quality.positions:,} positions.")
    return [measured, divergence, agreement]


def quality_checks(
    qualities: dict[str, Measurement], why_not: str, gates: Gates, limits: Limits
) -> list[Check]:
    """`qualities` are by the names of their texts."""
    if not qualities:
        return [not_run(name, why_not) for name in ("evaluation", "kl", "top_token_agreement")]
    by_check = zip(*(_on_one_text(quality, gates, limits) for quality in qualities.values()), strict=True)
    return [_on_every_text(dict(zip(qualities, each, strict=True)), len(qualities) > 1) for each in by_check]


def _compared(old: Measurement, new: Measurement, release: str, gates: Gates) -> Check:
    if not 0.9 < new.source_perplexity / old.source_perplexity < 1.1:
        return not_run("regression", f"The source has changed too much since release {release} to compare.")
    increase = _DEFAULT_KL_INCREASE if gates.max_kl_increase is None else gates.max_kl_increase
    limit = old.kl_mean * (1 + increase) + 2 * old.kl_mean_error + _NOISE
    detail = f"KL went from {old.kl_mean:.5f} in release {release} to {new.kl_mean:.5f}"
    return verdict("regression", new.kl_mean <= limit, f"{detail}, against a limit of {limit:.5f}.")


def regression_check(
    new: VariantRecord, manifest: Manifest, previous: Manifest | None, gates: Gates
) -> Check:
    earlier = previous.variants if previous else []
    old = next((variant for variant in earlier if variant.name == new.name), None)
    if previous is None or old is None:
        return not_run("regression", "No earlier release has this variant.")
    texts, before = text_names(manifest.evaluations), earlier_qualities(previous, manifest, new.name)
    pairs = zip(texts, before, new.qualities, strict=False)
    shared = {text: _compared(was, now, previous.id, gates) for text, was, now in pairs if was}
    if not shared:
        return not_run("regression", f"This and release {previous.id} were not measured on the same text.")
    if new.size < 0.99 * old.size:
        return not_run("regression", f"It is smaller than in release {previous.id}, so its KL may be higher.")
    return _on_every_text(shared, len(texts) > 1)
