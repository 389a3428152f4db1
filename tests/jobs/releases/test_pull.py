import subprocess

import pytest
from filelock import FileLock
from huggingface_hub import ModelCard

from cluster.errors import Unavailable
from cluster.store import FolderStore
from jobs.releases.download import UNFINISHED
from jobs.releases.layout import GENERATED, PLOT, manifest_key
from tests.support.releases import (
    FAILED,
    changed,
    file,
    folder_of,
    manifest,
    release,
    safetensors_variant,
    variant,
)

WEIGHTS = bytes(range(250)) * 4


@pytest.fixture
def made(store):
    made = manifest(variant(content=WEIGHTS), safetensors_variant(side_files=["config.json", "README.md"]))
    return release(store, made).manifest


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def flip(path, at=0):
    data = bytearray(path.read_bytes())
    data[at] = ord("1") if data[at] == ord("0") else ord("0")
    path.write_bytes(data)


def test_a_pull_is_the_release_and_a_second_downloads_nothing(store, releases, made, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert releases("pull", "tiny")["downloaded"] == sum(each.size for each in made.all_files)
    assert contents(tmp_path / f"tiny-{made.id}") == contents(folder_of(store, made))
    assert releases("pull", "tiny")["downloaded"] == 0
    assert releases("verify", f"tiny-{made.id}")["release"] == str(tmp_path / f"tiny-{made.id}")


def test_one_variant_lies_at_the_top_with_cards_of_its_own(releases, made, out):
    releases("pull", "tiny", out, "--variant", "w4a16")
    own = {"model.safetensors", "config.json", "W4A16/README.md", "LICENSE"}
    assert contents(out).keys() == own | set(GENERATED) - {PLOT}
    card = ModelCard.load(out / "README.md")
    assert "vllm serve . " in card.text and "Q4_K_M" not in card.text and card.data.library_name == "vllm"
    subprocess.run(["sha256sum", "--strict", "--quiet", "-c", "SHA256SUMS"], cwd=out, check=True)
    assert releases("verify", out)["problems"] == {}
    assert "It has Q4_K_M, W4A16" in releases("pull", "tiny", out, "--variant", "../x", exit_code=2)["error"]


@pytest.mark.parametrize(("spoil", "downloaded"), [(False, 400), (True, 1400)])
def test_a_pull_resumes_within_a_file(releases, made, out, monkeypatch, spoil, downloaded):
    read = FolderStore.read

    def cut_off(self, key, start=0, length=None):
        if start >= 600:
            raise Unavailable("The network is down.")
        return read(self, key, start, length)

    with monkeypatch.context() as patch:
        patch.setattr("cluster.store.base.CHUNK_BYTES", 100)
        patch.setattr(FolderStore, "read", cut_off)
        releases("pull", "tiny", out, "--variant", "Q4_K_M", exit_code=1)
    assert not (out / "model.gguf").exists() and not (out / "release-manifest.json").exists()
    if spoil:
        flip(out / UNFINISHED / made.variants[0].files[0].sha256)
    assert releases("pull", "tiny", out, "--variant", "Q4_K_M")["downloaded"] == downloaded
    assert (out / "model.gguf").read_bytes() == WEIGHTS and not (out / UNFINISHED).exists()


@pytest.mark.parametrize("path", ["Q4_K_M/model.gguf", "LICENSE", "README.md", "release-manifest.json"])
def test_one_changed_byte_or_missing_file_is_named_and_never_pulled(store, releases, made, out, path):
    stored = folder_of(store, made) / path
    flip(stored, stored.read_bytes().find(b"2026") if path.endswith("json") else 0)
    assert releases("verify", "tiny", exit_code=1)["problems"] == {path: "changed"}
    assert path in releases("pull", "tiny", out, exit_code=1)["error"]
    assert not (out / path).exists() and not (out / "release-manifest.json").exists()
    stored.unlink()
    assert releases("verify", "tiny", exit_code=1)["problems"] == {path: "missing"}
    assert path in releases("pull", "tiny", out, exit_code=1)["error"]


@pytest.mark.parametrize("start", ["Q4_K_M", "README"])
def test_a_line_cut_from_the_sums_is_noticed(store, releases, made, out, start):
    sums = folder_of(store, made) / "SHA256SUMS"
    sums.write_text(
        "".join(line for line in sums.read_text().splitlines(True) if not line[66:].startswith(start))
    )
    assert releases("verify", "tiny", exit_code=1)["problems"] == {"SHA256SUMS": "changed"}
    assert "SHA256SUMS" in releases("pull", "tiny", out, exit_code=1)["error"]
    sums.unlink()
    assert releases("verify", "tiny", exit_code=1)["problems"] == {"SHA256SUMS": "missing"}


@pytest.mark.parametrize("path", ["../escaped", "Q4_K_M/../../escaped", "ABSOLUTE", ".git/hooks/pre-commit"])
def test_a_manifest_cannot_make_pull_write_outside(store, releases, out, tmp_path, path):
    evil = manifest(files=[file(path.replace("ABSOLUTE", str(tmp_path / "escaped")))])
    store.save(manifest_key("tiny", evil.id), evil)
    assert "not a safe file name" in releases("pull", evil.id, out, exit_code=2)["error"]
    assert [each.name for each in tmp_path.iterdir()] == ["store"]


def test_the_default_folder_does_not_come_from_the_manifest(store, releases, made, tmp_path, monkeypatch):
    out = tmp_path / "deep/out"
    out.mkdir(parents=True), monkeypatch.chdir(out)
    store.save(manifest_key("tiny", made.id), changed(made, name="../escaped"))
    releases("pull", "tiny", exit_code=2)
    assert list(out.parent.rglob("*")) == [out]


@pytest.mark.parametrize(
    "link", ["Q4_K_M", "LICENSE", UNFINISHED, f"{UNFINISHED}/lock", f"{UNFINISHED}/DIGEST"]
)
def test_pull_never_writes_through_a_link(releases, made, out, tmp_path, link):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    place = out / link.replace("DIGEST", made.files[0].sha256)
    place.parent.mkdir(parents=True)
    place.symlink_to(elsewhere if link in ("Q4_K_M", UNFINISHED) else elsewhere / "file")
    assert "is a link" in releases("pull", "tiny", out, "--force", exit_code=2)["error"]
    assert not list(elsewhere.iterdir())


def test_other_files_are_replaced_only_by_force(releases, made, out):
    out.mkdir()
    (out / "README.md").write_text("mine"), (out / "notes.txt").write_text("mine")
    assert "README.md" in releases("pull", "tiny", out, exit_code=2)["error"]
    assert contents(out) == {"README.md": b"mine", "notes.txt": b"mine"}
    assert "notes.txt" in releases("pull", "tiny", out, "--force")["warnings"][0]
    assert "notes.txt" in releases("verify", out)["warnings"][0]


def test_wrong_destinations(store, releases, made, out):
    with FileLock(out / UNFINISHED / "lock"):
        assert "Another pull" in releases("pull", "tiny", out, exit_code=2)["error"]
    (out / "Q4_K_M").touch()
    for folder, cause in [
        (out, "in the way"),
        (out / "Q4_K_M", "is a file"),
        (folder_of(store, made), "inside the store"),
        ("s3://bucket/prefix", "local folder"),
    ]:
        assert cause in releases("pull", "tiny", folder, exit_code=2)["error"]


def test_a_refused_or_deprecated_release_is_warned_of(store, releases, out):
    release(store, bad := manifest(variant(checks=[FAILED])))
    releases("deprecate", bad.id, "--reason", "Superseded")
    refused, deprecated = releases("pull", bad.id, out)["warnings"]
    assert FAILED.detail in refused and "Superseded" in deprecated
