import shutil

import pytest

from jobs.releases.layout import draft_key, manifest_key
from tests.support.releases import (
    FAILED,
    GOLDEN,
    HOSTILE,
    VERSION_1,
    changed,
    file,
    manifest,
    place,
    quality,
    release,
    variant,
)
from tests.support.runs import cli, cli_json


@pytest.mark.parametrize("command", ["list", "show", "pull", "verify", "diff", "promote", "deprecate"])
def test_help_has_an_example(command):
    assert f"  quantfleet releases {command} " in cli("releases", command, "--help").stdout


def test_ways_to_name_a_release(store, releases):
    for release_id in ("abc1", "abd2"):
        release(store, manifest(id=release_id))
    release(store, manifest(variant(checks=[FAILED]), name="other", id="abc3"))
    found = [releases("show", each)["id"] for each in ("tiny", "tiny@latest", "tiny@abc", "ABD", "abc3")]
    assert found == ["abd2", "abd2", "abc1", "abd2", "abc3"]
    assert [row["id"] for row in releases("list", "tiny")["releases"]] == ["abd2", "abc1"]
    for arguments, cause in [
        (["show", "abc"], "2 releases match"),
        (["show", "tinny"], "Did you mean tiny"),
        (["show", "other"], "has no `latest`"),
        *((["show", wrong], "There is no release") for wrong in ("", "tiny@", "tiny@../other/abc3", "../x")),
        (["list", "../x"], "There is no release"),
        (["verify", "./absent"], "is not a release"),
        (["deprecate", "tiny"], "Pass either"),
        (["deprecate", "tiny", "--undo", "--reason", "x"], "Pass either"),
        (["deprecate", "tiny", "--reason", " "], "A reason must be"),
    ]:
        assert cause in releases(*arguments, exit_code=2)["error"], arguments


def test_a_damaged_manifest_is_listed_and_does_not_block_its_successor(store, releases):
    release(store, manifest(id="abc1"))
    store.write(manifest_key("tiny", "abc1"), [b"{"])
    store.delete(draft_key("releases/tiny/abc1"))  # Or it would be mended.
    assert release(store, manifest(id="abd2")).changed
    assert [row["states"] for row in releases("list")["releases"]] == [["latest"], ["damaged"]]


def test_diff_names_the_inputs_types_sizes_and_kl_that_changed(store, releases, no_plot):
    old = manifest(variant(quality=quality(0.2)), variant("Q8_0"))
    tensors = [changed(t, type="Q6_K") if "ffn_down.w" in t.name else t for t in old.variants[0].tensors]
    new = manifest(
        variant(content=b"more weights", quality=quality(0.15), tensors=tensors),
        source=changed(GOLDEN.source, side_files=[file("config.json"), *GOLDEN.source.side_files[1:]]),
        recipe=GOLDEN.recipe | {"variants": [{"type": "NVFP4", "tensor_types": ["ffn_down=Q6_K"]}]},
    )
    release(store, old), release(store, new)
    found = releases("diff", old.id)
    assert [c["input"] for c in found["inputs"]] == ["source file config.json", "recipe NVFP4.tensor_types"]
    assert found["variants"][0]["types"] == [
        {"old": "NVFP4", "new": "Q6_K", "tensors": ["blk.0.ffn_down.weight"]}
    ]
    shown = " ".join(cli("releases", "diff", old.id, new.id, "--store", store.uri).stdout.split())
    assert "Q4_K_M changed 7 B -> 12 B +5 B 0.20000 -> 0.15000 -0.05000 Q8_0 removed" in shown

    release(store, changed(new, id="0ther", evaluation=changed(new.evaluation, tokens_sha256="0" * 64)))
    shown = cli("releases", "diff", new.id, "--store", store.uri).stdout
    assert "evaluation tokens" in shown and "not comparable" in shown


def test_diff_tells_target_sizes_apart(store, releases, no_plot):
    first, second = ({"type": "MEASURED", "target_size": size} for size in (95_000_000, 100_000_000))
    for release_id, variants in {
        "abc1": [first, second],
        "abd2": [first | {"method": "rtn"}, second],
    }.items():
        release(store, manifest(id=release_id, recipe=GOLDEN.recipe | {"variants": variants}))
    assert [change["input"] for change in releases("diff", "abc1")["inputs"]] == ["recipe 95MB.method"]


def test_tables_cannot_drive_the_terminal(store, tmp_path):
    release(store, made := manifest(variant(checks=[changed(FAILED, detail=HOSTILE)]), description=HOSTILE))
    for command in (
        ["list"],
        ["show", made.id],
        ["pull", made.id, tmp_path / "out"],
        ["verify", made.id],
        ["promote", made.id, "--force"],
        ["deprecate", made.id, "--reason", "[red]old[/red]"],
    ):
        result = cli("releases", *command, "--store", store.uri)
        assert (result.exit_code, made.id in result.stdout, "\x1b" in result.output) == (0, True, False)


def test_a_release_without_cards_lists_shows_and_diffs(tmp_path):
    store = shutil.copytree(VERSION_1, tmp_path / "store")
    assert cli_json("releases", "list", "--store", store)["releases"][0]["states"] == ["latest"]
    assert "0.07459" in cli("releases", "show", "tiny", "--store", store).stdout
    assert cli_json("releases", "diff", "tiny", GOLDEN.id, "--store", store)["inputs"] == []
    problems = cli_json("releases", "verify", "tiny", "--store", store, exit_code=1)["problems"]
    assert problems == {"NVFP4/tiny-NVFP4.gguf": "missing"}  # The weights are not kept with the tests.


def test_a_release_without_cards_gets_them_when_pulled(store, releases, tmp_path):
    place(store, made := manifest())
    store.save(manifest_key("tiny", made.id), made)
    assert "no SHA256SUMS" in releases("verify", made.id)["warnings"][0]
    assert "README.md" in releases("pull", made.id, tmp_path / "out")["files"]
    assert releases("verify", tmp_path / "out")["warnings"] == []
