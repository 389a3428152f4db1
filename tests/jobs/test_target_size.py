"""Mixes that are measured to fit a size."""

import itertools
import random
import re
from pathlib import Path

import pytest

import jobs
from benchmarks import llama_cpp as judge
from cluster.outputs import Result
from tests.support.checkpoints import folder_of
from tests.support.models import make_model
from tests.support.runs import cli_json, gguf_types, manifest_of
from workers.stages.allocate import Allocate, cheapest, extrapolated


@pytest.mark.parametrize("seed", range(20))
def test_the_solver_finds_what_trying_everything_finds(seed):
    rng = random.Random(seed)
    options = {
        str(n): {kind: (32 * rng.randrange(1, 10**7), rng.random() ** 4) for kind in "abc"} for n in range(6)
    }
    totals = [
        tuple(map(sum, zip(*each, strict=True)))
        for each in itertools.product(*(t.values() for t in options.values()))
    ]
    budget = rng.choice(totals)[0] - rng.choice([0, 32]) if seed else min(totals)[0]
    size, cost = map(
        sum,
        zip(*(options[name][kind] for name, kind in cheapest(options, budget, budget).items()), strict=True),
    )
    assert size <= budget
    assert cost == pytest.approx(min(total for room, total in totals if room <= budget), rel=2e-3)


def test_a_type_that_was_not_measured_costs_a_quarter_for_each_further_bit():
    costs = extrapolated({"IQ4_XS": 9.0, "Q4_K": 8.0}, ["IQ4_XS", "Q4_K", "Q5_K", "Q8_0"])
    assert costs == {"IQ4_XS": 9, "Q4_K": 8, "Q5_K": 2, "Q8_0": 2 / 64}


@pytest.mark.parametrize(
    ("narrow_embeddings", "tried"), [(1, ["a"]), (3.4, ["a"]), (4, ["a", "b"]), (11, ["b"])]
)
def test_wider_embeddings_get_a_trial_only_if_they_could_matter(narrow_embeddings, tried):
    costs = {"token_embd.weight": {"a": narrow_embeddings, "b": 0}, "blk.0.ffn_up.weight": {"a": 10, "b": 0}}
    sizes = {name: {"a": 1, "b": 2} for name in costs}
    mixes = Allocate(costs=(), sizes=sizes, floor={}, budget=3, slack=0).worth_a_trial(costs)
    assert [mix["token_embd.weight"] for mix in mixes] == tried


def test_a_target_fits_and_beats_the_fixed_mix(model, quantize, llama_cpp, tmp_path):
    fixed = quantize(model, "Q4_K_M", "F32")
    size = fixed.variants[0].size
    (fitted,) = quantize(model, target_size=size).variants
    assert Path(fitted.files[0]).name == f"tiny-{fitted.name}-Q4_K_M.gguf"
    assert 0.99 * size <= Path(fitted.files[0]).stat().st_size <= size
    assert fitted.kl_mean < 0.8 * fixed.variants[0].kl_mean

    types = ["--tensor-type-file", folder_of(fitted) / "tensor-types.txt"]
    assert gguf_types(
        judge.quantize(fixed.variants[1].files[0], tmp_path / "theirs.gguf", "Q8_0", *types)
    ) == gguf_types(fitted.files[0])

    second = quantize(
        model, target_bpw=4, tensor_types=r"blk\.0\.attn_q\.=Q6_K", split_size="200KB", eval_tokens=0
    )
    assert cli_json("status", second.job, "--store", tmp_path / "store")["stages"]["collect"]["ran"] == 0
    variant = manifest_of(second.release).variants[0]
    assert (variant.name, len(variant.files) > 1) == ("4bpw", True)
    assert 0.99 * variant.target_size <= variant.size <= variant.target_size
    assert {(t.rule, t.type) for t in variant.tensors if t.rule != "measured"} == {
        ("always F32", "F32"),
        (r"rule blk\.0\.attn_q\.=Q6_K", "Q6_K"),
    }


@pytest.mark.parametrize("architecture", ["gpt2", "qwen3_5_moe_text"])
def test_the_estimated_costs_add_up_to_the_real_kl(architecture, quantize, small_data, tmp_path):
    folder = make_model(
        tmp_path / "model", architecture, num_experts_per_tok=4, tie_word_embeddings=architecture == "gpt2"
    )
    same_text = {"eval_text": small_data["calibration"], "eval_tokens": 512, "shard_windows": 8}
    result = quantize(folder, {"type": "Q5_K_S", "pure": True}, "QF-Q5_K_S", method="imatrix", **same_text)
    results = (
        Result.from_bytes(path.read_bytes(), "").value
        for path in (tmp_path / "store/results/weigh").iterdir()
    )
    estimate = sum(costs.get("Q5_K", 0) for value in results for costs in value.get("by_tensor", {}).values())
    assert estimate / (7 * 31) == pytest.approx(result.variants[0].kl_mean, rel=0.3)


def test_an_impossible_target_is_refused_with_the_smallest_size(model, tmp_path):
    def plan(size):
        return jobs.dry_run(jobs.load_recipe(model=str(model), target_size=size), store=tmp_path / "store")

    with pytest.raises(jobs.InputError, match="smallest possible size") as refused:
        plan("100 kB")
    smallest = int(re.search(r"size is ([\d,]+) bytes", str(refused.value))[1].replace(",", ""))
    assert plan(smallest).variants[0].size == smallest
    with pytest.raises(jobs.InputError):
        plan(smallest - 1)
