"""What a person decides about a release: to promote it, or to deprecate it."""

from dataclasses import replace

from cluster.documents import now
from cluster.errors import InputError
from cluster.store import Store
from jobs.releases.catalog import Release
from jobs.releases.latest import Latest, choose_latest, set_status
from jobs.releases.layout import latest_key, manifest_key, release_folder
from jobs.releases.publish import wait_for_deletion

MAX_REASON_CHARACTERS = 1000


def _restore(store: Store, release: Release, before: Latest) -> None:
    def change(current: Latest | None) -> Latest | None:
        if current is None or current.release != release.id:
            return None
        return before.model_copy(update={"generation": current.generation + 1})

    store.revise(latest_key(release.name), Latest, change)


def promote(store: Store, release: Release, *, force: bool = False) -> tuple[Release, str | None]:
    """Make a release `latest`. Returns it with its new status, and the id that `latest` named before."""
    if release.cautions and not force:
        raise InputError("\n".join([*release.cautions, "Add --force to promote it all the same."]))
    before = choose_latest(store, release.name, release.id, release.manifest.job)
    # `gc` sets its marker and then reads `latest`. So either it spares the release, or this sees the loss.
    wait_for_deletion(store, release.folder, lambda: None)
    if store.stat(manifest_key(release.name, release.id)) is None:
        if before:
            _restore(store, release, before)
        raise InputError(f"`gc` has just deleted {release.label}. Promote another release.")
    status = set_status(store, release.folder, promoted=now(), is_rolled_back=False)
    if before and before.release != release.id:
        set_status(store, release_folder(release.name, before.release), is_rolled_back=True)
    return replace(release, status=status), before.release if before else None


def deprecate(store: Store, release: Release, reason: str | None) -> Release:
    """A reason of None takes the mark away."""
    if reason is not None:
        reason = " ".join(reason.split())
        if not reason or len(reason) > MAX_REASON_CHARACTERS or not reason.isprintable():
            raise InputError(f"A reason must be 1 to {MAX_REASON_CHARACTERS} printable characters.")
    return replace(release, status=set_status(store, release.folder, deprecated=reason))
