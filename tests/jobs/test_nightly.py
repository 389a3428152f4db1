import json
from datetime import timedelta
from pathlib import Path

import pytest
import yaml

from cluster.documents import now
from cluster.store import open_store
from jobs import InputError, Manifest
from jobs.recipes.nightly import load_nightly
from jobs.releases.latest import Latest, move_latest
from jobs.releases.layout import latest_key
from tests.support.models import edit_weights, make_model
from tests.support.runs import cli_json

RECIPES = Path(__file__).parents[2] / "recipes"


def write(folder, **fields):
    (folder / "nightly.yaml").write_text(yaml.dump(fields))
    return str(folder / "nightly.yaml")


def statuses(result):
    return {entry["name"]: entry["status"] for entry in result["models"]}


def test_only_what_changed_is_rebuilt_and_a_failure_stops_one_model(model, small_data, tmp_path):
    other = make_model(tmp_path / "other", "gpt2", "gpt-2")
    variants = ["Q4_K_M", "Q6_K", "Q8_0", "NVFP4"]
    file = write(tmp_path, models=["tiny", "other"], variants=variants, **small_data)

    def night(exit_code=0):
        return cli_json("submit", "nightly", file, "--store", tmp_path / "store", exit_code=exit_code)

    first, second = night(), night()
    assert statuses(first) == {"tiny": "built", "other": "built"}
    assert (statuses(second), second["tasks"]["ran"]) == ({"tiny": "unchanged", "other": "unchanged"}, 0)

    edit_weights(model, lambda weights: weights["model.norm.weight"].mul_(2))
    third = night()
    assert statuses(third) == {"tiny": "built", "other": "unchanged"}
    assert 0 < third["tasks"]["ran"] < first["tasks"]["ran"] / 2

    edit_weights(model, lambda weights: weights["model.norm.weight"].fill_(float("nan")))
    edit_weights(other, lambda weights: weights["transformer.ln_f.bias"].mul_(2))
    write(tmp_path, models=["./absent", "tiny", "other"], variants=variants, **small_data)
    fourth = night(exit_code=1)
    assert statuses(fourth) == {"absent": "failed", "tiny": "failed", "other": "built"}
    assert json.loads(Path(fourth["files"][0]).read_text())["models"] == fourth["models"]


def test_calibration_sets_multiply_only_the_variants_that_use_data(tmp_path):
    variants = ["Q4_K_M", "BF16", {"type": "NVFP4", "method": "rtn"}]
    sets = {"prose": "a.txt", "chat": ["b.txt"]}
    models = ["owner/one@v1", {"model": "owner/two", "calibration": "own.txt", "variants": "Q8_0"}]
    one, two = load_nightly(write(tmp_path, models=models, variants=variants, calibration_sets=sets))
    assert (one.name, [variant.label for variant in one.variants]) == (
        "one",
        ["Q4_K_M-chat", "Q4_K_M-prose", "BF16", "NVFP4"],
    )
    assert one.variants[0].calibration == (str(tmp_path / "b.txt"),)
    assert [variant.label for variant in two.variants] == ["Q8_0"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"models": ["a/x", "b/X"]}, "two models that would be released as"),
        ({"models": ["a/x"], "varients": []}, "Did you mean variants"),
        ({"models": [{"name": "x"}]}, "model 1: model: Field required"),
        ({"models": []}, "at least 1 item"),
    ],
)
def test_wrong_nightly_files(tmp_path, fields, cause):
    with pytest.raises(InputError, match=cause):
        load_nightly(write(tmp_path, **fields))


def test_the_example_loads():
    assert len(load_nightly(str(RECIPES / "nightly.yaml"))) == 2


def test_a_slow_job_with_older_inputs_cannot_roll_latest_back(tmp_path):
    store, start = open_store(str(tmp_path)), now() - timedelta(hours=1)

    def publish(release, minute):
        manifest = Manifest.model_construct(name="model", id=release)
        return move_latest(store, manifest, "job", start + timedelta(minutes=minute))

    assert [publish("a", 0), publish("c", 2), publish("b", 1), publish("c", 4), publish("d", 3)] == [
        1,
        1,
        0,
        0,
        0,
    ]
    latest = store.load(latest_key("model"), Latest)
    assert (latest.release, latest.generation) == ("c", 2)
    assert publish("from a clock that is a day fast", 24 * 60)
    assert publish("e", 5)
