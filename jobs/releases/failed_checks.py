"""Remembers which checks a variant's bytes failed, so that a job which cannot run them does not pass it."""

from cluster.documents import Document, fingerprint
from cluster.store import Store
from jobs.releases.latest import statuses
from jobs.releases.layout import release_folder
from jobs.releases.manifest import SKIPPED, Check, Manifest, VariantRecord
from jobs.releases.mending import sound_manifest


class FailedChecks(Document):
    """It outlives the releases that it came from, since the same inputs would make the same bytes again."""

    details: dict[str, str]  # By check.


def _key(variant: VariantRecord) -> str:
    digests = sorted(file.sha256 for file in variant.all_files)
    return f"failed-checks/{fingerprint(digests)}.json"


def _failures(variant: VariantRecord, job: str) -> dict[str, str]:
    """A size is checked wherever a recipe limits it, so that failure need not be remembered."""
    failed = (check for check in variant.checks if check.status == "failed" and check.name != "size")
    return {check.name: f"{check.detail} (as job {job} found for the same files)" for check in failed}


def _in_refused_releases(store: Store, name: str) -> dict[str, dict[str, str]]:
    """By key. They stand in for a record that is lost, or that an earlier quantfleet did not write."""
    ids = (release for release, status in statuses(store, name).items() if status.refusals)
    refused = (sound_manifest(store, release_folder(name, release)) for release in ids)
    found: dict[str, dict[str, str]] = {}
    for manifest in filter(None, refused):
        for variant in manifest.variants:
            found.setdefault(_key(variant), {}).update(_failures(variant, manifest.job))
    return found


def _update(store: Store, variant: VariantRecord, job: str, recalled: dict[str, str]) -> dict[str, str]:
    passed = {check.name for check in variant.checks if check.status == "passed"}

    def change(stored: FailedChecks | None) -> FailedChecks | None:
        before = stored.details if stored else recalled
        details = {name: why for name, why in before.items() if name not in passed} | _failures(variant, job)
        return FailedChecks(details=details) if before or details else None

    doubt = f"{store.locate(_key(variant))} was damaged, and may have said so. If not, delete it"
    doubted = {check.name: doubt for check in variant.checks if check.name not in ("size", "regression")}
    after = store.revise(_key(variant), FailedChecks, change, FailedChecks(details=recalled or doubted))[1]
    return after.details if after else {}


def _could_not_run(check: Check, variant: VariantRecord) -> bool:
    """Top-token agreement is also "not run" where it was measured and has no limit."""
    return check.status == "not run" and not (check.name == "top_token_agreement" and variant.quality)


def standing_failures(store: Store, manifest: Manifest) -> tuple[list[str], list[str]]:
    """Record this job's verdicts. Returns refusals, and warnings for checks that the recipe skips."""
    recalled, refusals, warnings = _in_refused_releases(store, manifest.name), list[str](), list[str]()
    for variant in manifest.variants:
        details = _update(store, variant, manifest.job, recalled.get(_key(variant), {}))
        for check in (
            each for each in variant.checks if each.name in details and _could_not_run(each, variant)
        ):
            said = f"{variant.name}, {check.name} failed: {details[check.name]}."
            if check.detail.startswith(SKIPPED):
                warnings.append(f"{said} The recipe now skips it.")
            else:
                refusals.append(f"{said} That stands until the check passes, or `gates` skips it.")
    return refusals, warnings
