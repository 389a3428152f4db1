"""Several evaluation texts, and evaluation in windows of its own."""

import json
from pathlib import Path

import pytest

import jobs
from jobs.recipes.checks import Gates
from jobs.recipes.nightly import load_nightly
from jobs.releases import gates
from jobs.releases.cards import render_cards
from tests.support import releases
from tests.support.releases import GOLDEN, HOSTILE, changed, quality, recipe_in, rendered, variant
from tests.support.runs import cli, cli_json, manifest_of
from tests.support.vocabularies import EVALUATION_TEXT

QUICK = {"method": "rtn", "eval_tokens": 128}


@pytest.fixture
def two(small_data):
    return [small_data["eval_text"], small_data["calibration"]]


def test_a_recipe_takes_one_file_or_a_list(tmp_path):
    for given in ("x", ["x"]):
        assert jobs.Recipe(model="m", eval_text=given).eval_text == "x"
    (path := tmp_path / "nightly.yaml").write_text(
        "models: [m]\neval_text: [a, b]\neval_window_tokens: 16384"
    )
    (recipe,) = load_nightly(str(path))
    assert (recipe.eval_text, recipe.eval_tokens) == ((str(tmp_path / "a"), str(tmp_path / "b")), 16384)
    assert jobs.Recipe.model_validate_json(recipe.model_dump_json()) == recipe


def test_an_added_text_is_all_that_runs_and_is_shown_everywhere(
    tiny_llama, quantize, small_data, two, tmp_path
):
    store, keys = tmp_path / "store", QUICK | {"eval_text": two}
    one = quantize(tiny_llama, "Q8_0", **QUICK)
    recipe = jobs.load_recipe(model=str(tiny_llama), variants="Q8_0", **small_data | keys)
    stages = jobs.dry_run(recipe, store=store).stages
    assert {name for name, counts in stages.items() if counts.to_run} == {"calibrate", "evaluate"}
    assert stages["evaluate"].to_run == stages["evaluate"].cached

    both = quantize(tiny_llama, "Q8_0", **keys)
    first, second = both.variants[0].texts
    assert both.is_new and both.variants[0].gates["regression"] == "passed"
    assert both.variants[0].kl_mean == first.kl_mean == one.variants[0].kl_mean != second.kl_mean
    assert (first.kl_change, second.kl_change, second.name, second.tokens) == (
        0,
        None,
        "calibration.txt",
        128,
    )
    assert manifest_of(both.release).variants[0].further_qualities[0].kl_mean == second.kl_mean
    pages = {path.stem: path.read_text() for path in Path(both.release).glob("*.md")}
    shown = cli("releases", "show", "tiny", "--store", store).stdout
    assert all(second.name in page for page in [*pages.values(), shown])
    assert all(f"{second.kl_mean:.5f}" in page for page in (pages["README"], pages["BENCHMARKS"], shown))
    assert "- evaluation.txt\n- calibration.txt" in recipe_in(pages["PROVENANCE"])

    flags = "--model", tiny_llama, "--eval-text", two[1], "--eval-text", two[0], "--eval-tokens", 128
    command = "submit", "eval", both.variants[0].files[0], *flags, "--store", store
    judged = cli_json(*command, "--window-tokens", 64)
    assert [each["kl_mean"] for each in judged["variants"][0]["texts"]] == [second.kl_mean, first.kl_mean]
    assert judged["variants"][0]["kl_mean"] == second.kl_mean
    report = json.loads(Path(cli_json(*command, "--window-tokens", 128)["files"][0]).read_text())
    assert [each["window_tokens"] for each in (report["data"], *report["further_evaluations"])] == [128, 128]


def test_other_windows_are_another_release_and_leave_calibration_cached(
    tiny_llama, quantize, small_data, tmp_path
):
    keys = {"method": "imatrix", "calibration_tokens": 128, "eval_tokens": 128}
    short = quantize(tiny_llama, "Q4_0", **keys)
    recipe = jobs.load_recipe(
        model=str(tiny_llama), variants="Q4_0", eval_window_tokens=128, **small_data | keys
    )
    stages = jobs.dry_run(recipe, store=tmp_path / "store").stages
    assert {name for name, counts in stages.items() if counts.to_run} == {"calibrate", "evaluate"}
    long = manifest_of(jobs.submit(recipe, store=tmp_path / "store").release)
    assert (long.evaluation.window_tokens, long.variants[0].calibration.window_tokens) == (128, 64)
    assert long.evaluation.tokens_sha256 == manifest_of(short.release).evaluation.tokens_sha256

    # Without calibration, nothing but the window tells these apart.
    made = [quantize(tiny_llama, "Q8_0", window_tokens=n, **QUICK) for n in (64, 128, 64, 128)]
    assert [each.variants[0].texts[0].window_tokens for each in made] == [64, 128, 64, 128]
    assert [each.is_new for each in made] == [True, True, False, False]


def test_planning_warns_of_each_text_and_window(tiny_llama, two, tmp_path):
    def planned(*flags, exit_code=0):
        given = (
            "--model",
            tiny_llama,
            "--variant",
            "Q4_0",
            "--calibration",
            two[1],
            "--store",
            tmp_path / "store",
        )
        return cli_json("submit", "quantize", *given, *flags, "--dry-run", exit_code=exit_code)

    plan = planned("--eval-text", two[0], "--eval-text", two[1], "--window-tokens", 16384)
    said = "\n".join(plan["warnings"])
    assert "evaluation windows have 512 tokens and not 16,384, because the model's context" in said
    assert "of the 16,384 evaluation tokens wanted in evaluation.txt" in said
    assert "text in calibration.txt is also calibration text" in said and "text in evaluation.txt" not in said
    assert any(
        "Pass --eval-tokens 256" in w for w in planned("--window-tokens=256", "--eval-tokens=64")["warnings"]
    )

    (copy := tmp_path / "copy.txt").write_text(EVALUATION_TEXT)
    (short := tmp_path / "short.txt").write_text(EVALUATION_TEXT[:500])
    for other, cause in {two[0]: "given twice", copy: "hold the same text", short: "short.txt gives"}.items():
        assert cause in planned("--eval-text", two[0], "--eval-text", other, exit_code=2)["error"]


def measured(**kls):
    first, *rest = (
        changed(GOLDEN.evaluation, origin="files", files=[file], tokens_sha256=file.sha256)
        for file in map(releases.file, kls)
    )
    own, *others = map(quality, kls.values())
    return releases.manifest(
        variant(quality=own, further_qualities=others), evaluation=first, further_evaluations=rest
    )


def test_gates_hold_on_every_text_and_name_the_one_that_fails():
    good = changed(quality(0.1), top_token_agreement=0.9, source_perplexity=10)
    bad, flat = changed(good, kl_mean=2, top_token_agreement=0.1), changed(good, source_perplexity=999)

    def judged(**qualities):
        return gates.quality_checks(qualities, "", Gates(), gates.limits_for(Gates(), 8))[1:]

    for check in judged(prose=good, code=bad, noise=flat):
        assert (
            check.status == "failed" and check.detail.startswith("On code: ") and "prose" not in check.detail
        )
    assert [check.status for check in judged(prose=good, noise=flat)] == ["passed", "not run"]


def test_regression_compares_the_shared_texts_in_any_order():
    def compared(**kls):
        new = measured(**kls)
        return gates.regression_check(new.variants[0], new, measured(prose=0.1, code=0.5), Gates())

    assert compared(chat=9, code=0.5, prose=0.1).status == "passed"
    assert compared(chat=9).status == "not run"
    worse = compared(code=0.5, prose=0.3)
    assert worse.status == "failed" and worse.detail.startswith("On prose: KL went from 0.10000")


def test_the_names_of_texts_stay_text(no_plot):
    def structure(name):
        cards = render_cards(measured(**{name: 0.1, f"{name}2": 0.2}), b"")
        tokens = (token for page in cards if page.endswith(".md") for token in rendered(cards[page].decode()))
        return [token.type for token in tokens if token.type not in ("text", "code_inline")]

    assert structure(HOSTILE) == structure("plain")
