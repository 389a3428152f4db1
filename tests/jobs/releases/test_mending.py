"""What is decided about releases outlives damage to the records of it."""

import shutil
from pathlib import Path

import pytest

from cluster.documents import fingerprint
from cluster.store.marker import MARKER_KEY, connect_store
from jobs.releases.latest import latest_release
from jobs.releases.layout import draft_key, release_folder
from tests.support.releases import FAILED, changed, collect, folder_of, manifest, numbered, release, variant

MANIFEST = "release-manifest.json"


def record_of(store):
    return Path(store.locate(store.entries("failed-checks")[0].key))


def damage_latest(store):
    store.write("releases/tiny/latest.json", [b""])


def judged(store, status, detail=""):
    check = changed(FAILED, name="runtime", status=status, detail=detail)
    return release(store, manifest(variant(checks=[check]), id=fingerprint([status, detail])[:16]))


def test_a_failed_check_stands_for_the_same_bytes_until_it_passes(store):
    judged(store, "failed", "vLLM refuses it")
    for lose in (
        lambda: None,
        record_of(store).unlink,
        lambda: record_of(store).write_text("{"),
        lambda: collect(store, 0),
    ):
        lose()
        again = judged(store, "not run", "QUANTFLEET_VLLM names no vLLM.")
        assert not again.changed and "runtime failed: vLLM refuses it" in again.refusals[0]
    skipped = judged(store, "not run", "The recipe skips the runtime.")
    assert skipped.changed and "The recipe now skips it" in skipped.warnings[0]
    assert (
        judged(store, "passed").changed and judged(store, "not run", "QUANTFLEET_VLLM names no vLLM.").changed
    )


@pytest.mark.parametrize("lose", [Path.unlink, lambda path: path.write_text("{")], ids=["deleted", "cut"])
def test_a_rollback_outlives_the_loss_of_latest(store, releases, lose):
    release(store, old := numbered(0)), release(store, bad := numbered(1))
    releases("promote", old.id)
    lose(Path(store.locate("releases/tiny/latest.json")))
    assert "was rolled back" in release(store, bad).warnings[0]
    assert latest_release(store, "tiny") == old.id and "latest.json was damaged or lost" in store.repairs[0]
    assert release(store, numbered(2)).changed


def test_a_release_whose_status_is_damaged_counts_as_deprecated_until_a_person_says(store, releases):
    release(store, old := numbered(0)), release(store, numbered(1))
    releases("deprecate", old.id, "--reason", "Wrong template")
    Path(f"{folder_of(store, old)}.status.json").write_text('{"format_v')
    assert collect(store, 0).releases == []
    assert "releases deprecate --undo" in release(store, old).warnings[0]
    releases("deprecate", old.id, "--undo")
    assert release(store, old).changed


def test_a_manifest_without_a_checksum_is_checked_against_the_sums(store, releases):
    release(store, made := manifest())
    store.delete(draft_key(release_folder("tiny", made.id)))
    (folder_of(store, made) / "release-manifest.json").write_text(changed(made, job="x").model_dump_json())
    assert "does not match SHA256SUMS" in releases("show", made.id, exit_code=1)["error"]


def test_a_failure_that_nothing_else_recalls_is_not_forgotten(store):
    judged(store, "failed"), collect(store, 0)
    record_of(store).write_text("")
    assert f"{record_of(store)} was damaged" in judged(store, "not run").refusals[0]
    record_of(store).unlink()  # As the refusal says.
    collect(store, 0)
    assert judged(store, "not run").changed


@pytest.mark.parametrize("command", [["promote"], ["verify", "--repair"], None])
def test_a_deleted_manifest_costs_no_weights(store, releases, command):
    release(store, old := numbered(0)), release(store, numbered(1))
    before = (path := folder_of(store, old) / MANIFEST).read_bytes()
    path.unlink()
    releases(*command, old.id) if command else collect(store, 5)
    assert path.read_bytes() == before
    path.unlink(), store.delete(draft_key(release_folder("tiny", old.id)))
    report = collect(store, 5)
    assert report.releases == [] and f"{path} is missing" in report.warnings[0]


def test_another_releases_manifest_or_draft_is_not_believed(store, releases):
    release(store, one := numbered(0)), release(store, two := numbered(1))
    drafts = [store.locate(draft_key(release_folder("tiny", each.id))) for each in (one, two)]
    shutil.copy(folder_of(store, one) / MANIFEST, folder_of(store, two)), shutil.copy(*drafts)
    assert "that of another release" in releases("show", two.id, exit_code=1)["error"]
    assert release(store, two).manifest.id == latest_release(store, "tiny") == two.id
    assert releases("verify", two.id)["problems"] == {}


def test_latest_is_recalled_through_returns_deletions_and_damaged_manifests(store, releases):
    one, two = numbered(0), numbered(1)
    for made in (one, two, one):
        release(store, made)
    damage_latest(store), (folder_of(store, one) / MANIFEST).write_text("")
    collect(store, 5)
    assert latest_release(store, "tiny") == one.id
    releases("promote", two.id), collect(store, 0), damage_latest(store)
    assert "was rolled back" in release(store, one).warnings[0]
    assert latest_release(store, "tiny") == two.id


def test_latest_is_recalled_though_it_is_deprecated(store, releases):
    release(store, made := manifest()), releases("deprecate", made.id, "--reason", "Old")
    damage_latest(store)
    assert releases("deprecate", "tiny", "--undo")["states"] == ["latest"]


def test_a_job_says_when_it_cannot_compare_with_latest(store):
    release(store, old := numbered(0)), collect(store, 5)
    (path := folder_of(store, old) / MANIFEST).write_text("")
    assert release(store, numbered(1)).changed
    assert f"{path} is damaged or lost, so nothing is compared" in store.repairs[0]


def test_releases_alone_show_that_a_folder_is_a_store(store):
    release(store, manifest()), store.delete(MARKER_KEY)
    assert connect_store(store.uri, create=True).stat(MARKER_KEY)
