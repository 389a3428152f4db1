"""What a job stores and asks of the store, as models grow."""

import pytest
import yaml

import jobs
from cluster.cache import Cache
from cluster.store import open_store
from tests.support.models import edit_weights, make_model
from tests.support.runs import cli_json, release_digests
from workers.statistics.replay import BlockInputs

FEW_TOKENS = {"calibration_tokens": 128, "eval_tokens": 64}


def entries(store, *folders):
    return [entry for folder in folders for entry in open_store(str(store)).entries(folder)]


def mixture(folder, experts):
    return make_model(
        folder, "qwen3_moe", "qwen2", num_experts=experts, moe_intermediate_size=32, hidden_size=64
    )


def test_sixteen_times_the_experts_at_most_double_the_objects(quantize, tmp_path):
    counts, variants = [], ["Q4_0", {"type": "W4A16", "group_size": 32}]
    for experts in (8, 128):
        store = tmp_path / f"store-{experts}"
        quantize(mixture(tmp_path / f"of-{experts}", experts), *variants, store=store, **FEW_TOKENS)
        counts.append(len(entries(store, "blobs", "results")))
    assert counts[1] <= 2 * counts[0]


def test_experts_that_are_shared_out_between_tasks_are_quantized_as_well(quantize, tmp_path, monkeypatch):
    model, plain = mixture(tmp_path / "model", 8), {"type": "Q4_0", "name": "plain", "method": "imatrix"}
    variants = [plain, "Q4_0", {"type": "W4A16", "group_size": 32}]
    whole = quantize(model, *variants)
    monkeypatch.setattr("jobs.graphs.ranges._EXPERT_PARAMETERS_IN_A_TASK", 3 * 3 * 32 * 64)
    shared = quantize(model, *variants, store=tmp_path / "shared")
    assert "block 1, experts from 5" in "".join(
        cli_json("logs", shared.job, "--store", tmp_path / "shared")["lines"]
    )
    assert [each.kl_mean for each in shared.variants] == pytest.approx(
        [each.kl_mean for each in whole.variants], rel=0.1
    )
    assert release_digests(shared.release).items() & release_digests(whole.release).items()


def test_block_inputs_cost_at_most_a_byte_for_each_token_column_and_block(quantize, small_data, tmp_path):
    quantize(make_model(tmp_path / "model", num_hidden_layers=6), "Q4_0", eval_tokens=0)
    keys = (
        entry.key.removeprefix("results/").removesuffix(".json")
        for entry in entries(tmp_path / "store", "results/collect")
    )
    found = Cache(open_store(str(tmp_path / "store"))).find(keys).values()
    kept = {
        blob for each in found if "blocks" in each.value for blob in each.read(BlockInputs).blocks.values()
    }
    assert 0 < sum(blob.size for blob in kept) <= small_data["calibration_tokens"] * 256 * 6


def test_the_source_is_stored_once_and_a_variant_twice(model, quantize, tmp_path):
    result = quantize(model, "Q8_0", "W4A16", method="rtn", eval_tokens=0)
    least = (model / "model.safetensors").stat().st_size + 2 * sum(each.size for each in result.variants)
    assert sum(entry.size for entry in entries(tmp_path / "store", "")) < 1.05 * least


def test_a_changed_tensor_leaves_the_others_of_its_pack_cached(model, quantize, tmp_path):
    quantize(model, "Q8_0", method="rtn", eval_tokens=0)
    before = len(entries(tmp_path / "store", "results/quantize"))
    edit_weights(model, lambda weights: weights["model.layers.0.mlp.up_proj.weight"].mul_(2))
    quantize(model, "Q8_0", method="rtn", eval_tokens=0)
    assert len(entries(tmp_path / "store", "results/quantize")) == before + 1


def test_a_nightly_holds_one_copy_of_a_file_that_its_models_share(model, small_data, tmp_path, monkeypatch):
    models = [{"model": str(model), "name": name} for name in ("one", "two")]
    (tmp_path / "nightly.yaml").write_text(yaml.dump({"models": models, **small_data}))
    monkeypatch.setattr("jobs.api.Launcher.launch", lambda _, kind, name, plans, refused: plans)
    one, two = (
        plan.inputs.contents
        for plan in jobs.submit_nightly(tmp_path / "nightly.yaml", store=tmp_path / "store")
    )
    assert len(one) > 2 and all(data is two[blob] for blob, data in one.items())
