import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from cluster.documents import now
from cluster.errors import InputError, StoreError
from cluster.store import FolderStore
from jobs.maintenance.gc import collect_garbage
from jobs.releases import decisions
from jobs.releases.catalog import find_release
from jobs.releases.latest import latest_release, load_latest
from jobs.releases.layout import draft_key, release_folder
from jobs.releases.publish import publish
from jobs.tracking.monitor import Display, Monitor
from jobs.tracking.records import JobRecord, new_job_id
from tests.support.releases import (
    FAILED,
    changed,
    collect,
    file,
    folder_of,
    manifest,
    numbered,
    place,
    quality,
    release,
    variant,
)


class WatchedStore(FolderStore):
    """Notes each write, and fails the one after `limit`."""

    def __init__(self, folder, limit=None):
        super().__init__(folder)
        self.written, self.limit = [], limit

    def write(self, key, chunks, **options):
        if len(self.written) == self.limit:
            raise StoreError("The disk is full.")
        self.written.append(key)
        super().write(key, chunks, **options)


def sums_hold(folder):
    return (
        subprocess.run(["sha256sum", "--strict", "--quiet", "-c", "SHA256SUMS"], cwd=folder).returncode == 0
    )


def states(releases):
    return {row["id"]: row["states"] for row in releases("list")["releases"]}


def test_sha256sum_accepts_a_release_and_every_other_file_is_listed(store, no_plot):
    made = manifest(variant(quality=quality(0.1), side_files=[file("Q4_K_M/é $x  'y' (1).txt")]))
    assert release(store, made).changed
    folder = folder_of(store, made)
    listed = {line[66:] for line in (folder / "SHA256SUMS").read_text().splitlines()}
    assert listed | {"SHA256SUMS"} == {str(p.relative_to(folder)) for p in folder.rglob("*") if p.is_file()}
    assert sums_hold(folder)


def test_cards_then_status_then_manifest_then_latest(store):
    watched = WatchedStore(store.uri)
    publish(watched, refused := numbered(0, checks=[FAILED]), now())
    names = [key.rpartition("/")[2] for key in watched.written if key.startswith("releases/")]
    assert names[-3:] == ["SHA256SUMS", f"{refused.id}.status.json", "release-manifest.json"]
    publish(watched, numbered(1), now())
    assert [key.rpartition("/")[2] for key in watched.written[-2:]] == [
        "release-manifest.json",
        "latest.json",
    ]


@pytest.mark.parametrize("writes", range(8))
def test_another_job_finishes_what_was_cut_off_at_any_write(store, writes):
    place(store, made := manifest(job="first"))
    with pytest.raises(StoreError):
        publish(WatchedStore(store.uri, writes), made, now())
    assert latest_release(store, "tiny") is None
    assert release(store, manifest(job="second")).changed
    assert sums_hold(folder_of(store, made))


def test_racing_jobs_agree_on_every_byte(store, monkeypatch):
    everyone = threading.Barrier(4)

    def plot(made):
        everyone.wait(30)  # By now each has seen that there is no manifest.
        return made.job.encode()

    monkeypatch.setattr("jobs.releases.cards.quality_plot", plot)
    rivals = [manifest(variant(quality=quality(0.1)), job=f"job-{n}") for n in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda made: release(store, made), rivals))
    (winner,) = {result.manifest.job for result in results}
    assert sum(result.changed for result in results) == 1
    assert winner in (folder_of(store, rivals[0]) / "PROVENANCE.md").read_text()
    assert sums_hold(folder_of(store, rivals[0]))


def test_an_unchanged_run_writes_only_latest_and_imports_no_matplotlib(store, no_plot):
    release(store, made := manifest(variant(quality=quality(0.1))))
    again = publish(watched := WatchedStore(store.uri), changed(made, job="later"), now())
    assert (again.is_new, again.changed, again.warnings, again.manifest) == (False, False, [], made)
    assert watched.written == ["releases/tiny/latest.json"]
    script = (
        "import sys, jobs.cli; from jobs.releases.publish import *; from cluster.store import open_store;"
        "store = open_store(sys.argv[1]); made = latest_manifest(store, 'tiny');"
        "publish(store, made, made.created); print({'matplotlib', 'torch', 'ray'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, store.uri], text=True) == "set()\n"


@pytest.mark.parametrize("fields", [{"name": "../x"}, {"name": "a/b"}, {"id": ".."}])
def test_a_name_cannot_choose_another_key(store, fields):
    with pytest.raises(InputError):
        publish(store, manifest(**fields), now())
    assert [entry.key for entry in store.entries()] == ["quantfleet-store.json"]


def test_a_refused_release_is_inspectable_and_needs_force(store, releases):
    release(store, good := numbered(0))
    result = release(store, bad := numbered(1, checks=[FAILED]))
    assert (result.changed, result.refusals, latest_release(store, "tiny")) == (False, bad.refusals, good.id)
    assert releases("show", bad.id)["refusals"] == bad.refusals
    assert releases("verify", bad.id)["problems"] == {}
    assert FAILED.detail in releases("promote", bad.id, exit_code=2)["error"]
    assert releases("promote", bad.id, "--force")["states"] == ["latest", "promoted", "refused"]


def test_a_further_refusal_lasts_until_a_job_no_longer_finds_it(store, releases):
    release(store, old := numbered(0))
    assert release(store, new := numbered(1), ["KL rose"]).refusals == ["KL rose"]
    assert states(releases) == {new.id: ["refused"], old.id: ["latest"]}
    assert release(store, new).changed
    assert states(releases) == {new.id: ["latest"], old.id: []}
    assert "already named" in release(store, numbered(1, checks=[FAILED])).warnings[0]


def test_latest_never_moves_to_a_manifest_that_holds_a_failed_check(store):
    release(store, numbered(0, checks=[FAILED]))
    again = release(store, numbered(0))
    assert not again.changed and "for the same files" in again.refusals[0]


def test_a_rollback_holds_until_the_inputs_change(store, releases):
    old, bad, fixed, slow = map(numbered, range(4))
    release(store, old), release(store, bad)
    assert releases("promote", f"tiny@{old.id[:5]}")["previous"] == bad.id
    assert states(releases) == {bad.id: ["rolled back"], old.id: ["latest", "promoted"]}
    again = release(store, bad)
    assert not again.changed and "was rolled back" in again.warnings[0]
    assert "after this job" in publish(store, slow, now() - timedelta(minutes=1)).warnings[0]
    assert release(store, fixed).changed and not release(store, bad).changed
    assert releases("promote", bad.id)["changed"] and not releases("promote", bad.id)["changed"]
    assert (release(store, bad).warnings, load_latest(store, "tiny").generation) == ([], 5)


def test_a_deprecation_holds_even_after_gc_until_it_is_undone(store, releases):
    release(store, old := numbered(0)), release(store, numbered(1))
    assert releases("deprecate", old.id, "--reason", "Wrong\ntemplate")["deprecated"] == "Wrong template"
    assert "Wrong template" in releases("promote", old.id, exit_code=2)["error"]
    assert collect(store, 0).releases == [str(folder_of(store, old))]
    again = release(store, old)
    assert not again.changed and "deprecated (Wrong template)" in again.warnings[0]
    assert releases("deprecate", old.id, "--undo")["states"] == []
    assert release(store, old).changed


def test_refused_releases_do_not_push_out_good_ones(store, releases):
    good = [release(store, numbered(n)).manifest.id for n in range(3)]
    refused = [release(store, numbered(n), ["KL rose"]).manifest.id for n in range(3, 6)]
    report = collect_garbage(store, keep_releases=2, keep_days=0, dry_run=True)
    assert collect(store, 2).removed == report.removed
    assert set(states(releases)) == {*good[1:], *refused[1:]}
    assert not [entry for entry in store.entries() if refused[0] in entry.key or "results" in entry.key]


def test_gc_takes_a_draft_with_its_release_and_spares_one_that_a_job_may_use(store):
    old, leased = (release_folder("tiny", release(store, numbered(n)).manifest.id) for n in range(2))
    collect_garbage(store, keep_releases=0, keep_days=14, dry_run=False)
    assert store.stat(draft_key(old)) is None
    later = now() + timedelta(hours=1)  # So that the draft is older than the job.
    times = {"submitted": later, "heartbeat": later, "lost_after_seconds": 60}
    record = JobRecord(
        job=new_job_id(), kind="quantize", name="tiny", status="pending", address=None, retry_of=None, **times
    )
    with Monitor(store, record, Display()) as monitor:
        monitor.extend_lease(folders={leased})
        collect(store, 0)
    assert store.stat(draft_key(leased))


def test_promoting_what_gc_has_just_taken_leaves_latest_as_it_was(store):
    old, new = (release(store, numbered(n)).manifest for n in range(2))
    found = find_release(store, old.id)
    collect(store, 0)
    with pytest.raises(InputError, match="has just deleted"):
        decisions.promote(store, found)
    latest = load_latest(store, "tiny")
    assert (latest.release, latest.held_back) == (new.id, [])
