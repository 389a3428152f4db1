"""What a user is told before a job, while it runs, and at its end."""

import re

import pytest
import yaml

import jobs
from cluster.fleet import Fleet, Resources
from cluster.store import open_store
from jobs.running.results import STAGES
from jobs.tracking.monitor import Display
from jobs.tracking.records import find_record, save_record
from tests.support.models import hollow_model, make_model
from tests.support.runs import cli, cli_json


@pytest.fixture
def plan(small_data, tmp_path):
    def dry_run(model, *variants, **keys):
        recipe = jobs.load_recipe(model=str(model), variants=list(variants) or None, **small_data | keys)
        return jobs.dry_run(recipe, store=tmp_path / "store")

    return dry_run


@pytest.mark.parametrize(
    ("architecture", "variants"), [("llama", ["Q4_K_M", "W4A16"]), ("granitemoe", ["Q4_K_M"])]
)
def test_bytes_and_objects_are_near_what_the_job_stores(architecture, variants, plan, quantize, tmp_path):
    model = make_model(tmp_path / "model", architecture, num_hidden_layers=4)
    expected = plan(model, *variants).estimate
    quantize(model, *variants)
    stored = open_store(str(tmp_path / "store")).entries()
    assert expected.store_bytes == pytest.approx(sum(entry.size for entry in stored), rel=0.25)
    assert expected.store_objects == pytest.approx(len(stored), rel=0.25)
    assert plan(model, *variants).estimate.seconds == 0


def test_rates_are_assumed_until_a_job_of_the_store_has_measured_them(model, plan, quantize, tmp_path):
    assumed = plan(model, "Q8_0").estimate.stages
    assert not any(stage.is_measured for stage in assumed.values())
    store = open_store(str(tmp_path / "store"))
    record = find_record(store, quantize(model, "Q4_0", method="rtn", eval_tokens=0).job)
    slow = record.stages["quantize"].model_copy(
        update={"task_seconds": 3_000_000, "expected_seconds": 10_000}
    )
    save_record(store, record.model_copy(update={"stages": {"quantize": slow}}))
    measured = plan(model, "Q8_0").estimate.stages
    assert [name for name, stage in measured.items() if stage.is_measured] == ["quantize"]
    assert measured["quantize"].task_seconds == pytest.approx(300 * assumed["quantize"].task_seconds, rel=0.4)


def test_a_dry_run_is_short_and_lists_tensors_only_if_asked(tiny_llama, tmp_path):
    command = ["submit", "quantize", "--model", tiny_llama, "--dry-run", "--store", tmp_path / "store"]
    short = cli(*command).stdout
    assert len(short.splitlines()) < 30 and "blk.0.attn_q.weight" not in short
    assert all(text in short for text in ("Time: about", "Store: about", "A node needs", "assumed"))
    assert "blk.0.attn_q.weight" in cli(*command, "--verbose").stdout


def test_it_warns_of_experts_that_will_see_too_few_tokens(plan, tmp_path):
    model = make_model(tmp_path / "model", "granitemoe")
    (warning,) = plan(model, calibration_tokens=128).warnings
    enough = int(re.search(r"Each of 4 experts will see about 64 .* --calibration-tokens (\d+)", warning)[1])
    assert plan(model, calibration_tokens=enough).warnings == []


def test_it_warns_where_no_node_could_hold_the_model_to_write_its_text(plan, tmp_path, monkeypatch):
    sizes = {"hidden_size": 4096, "intermediate_size": 8192, "num_hidden_layers": 8, "vocab_size": 640}
    model = hollow_model(tmp_path / "model", {"model_type": "llama", "num_attention_heads": 32, **sizes})
    monkeypatch.setattr("jobs.running.preview.this_machine", lambda: Fleet((Resources(2, 0, 5 * 2**30),), 1))
    assert "to write its own text" in " ".join(plan(model, calibration=None).warnings)
    assert "to write its own text" not in " ".join(plan(model).warnings)


def test_progress_has_stages_in_order_the_models_name_and_the_time_left(model, small_data, no_plot, tmp_path):
    class Keeping(Display):
        def show(self, record):
            shown.append(record)

    shown = []
    jobs.submit(jobs.load_recipe(model=str(model), **small_data), store=tmp_path / "store", display=Keeping())
    assert all(list(each.stages) == [name for name in STAGES if name in each.stages] for each in shown)
    first, *_, last = (each for each in shown if each.building == ["tiny"])
    assert "quantize" not in first.stages
    assert first.seconds_left > 3 * last.seconds_left


def test_a_nightlys_status_has_its_summary_and_says_which_gates_ran(model, no_plot, tmp_path):
    nightly = {"models": ["tiny"], "variants": "Q8_0", "method": "rtn", "eval_tokens": 0}
    (tmp_path / "nightly.yaml").write_text(yaml.dump(nightly))
    ran = cli("submit", "nightly", tmp_path / "nightly.yaml", "--store", tmp_path / "store")
    assert re.search(r"\(tiny: about .* left\)", ran.stderr)
    (job,) = cli_json("list", "--store", tmp_path / "store")["jobs"]
    assert ran.stdout in cli("status", job["job"], "--store", tmp_path / "store").stdout
    assert re.search(r"gates passed +failed +not run\n.*Q8_0 .* structure.* - .*runtime", ran.stdout)
