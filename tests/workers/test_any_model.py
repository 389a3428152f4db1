"""Families that have no code of their own here. `benchmarks.families` sweeps them all."""

import json
import re
from functools import cache

import numpy as np
import pytest
import torch
import transformers

import jobs
from benchmarks.families import try_family
from benchmarks.tiny_models import load_model, save_tiny_model
from cluster.cache import Cache
from cluster.outputs import Context
from cluster.store import open_store
from jobs.graphs.job import draft_job
from jobs.planner.plan import make_plan
from jobs.planner.request import pin
from tests.support.checkpoints import decoded, folder_of
from tests.support.models import edit_json, edit_weights, hollow_model, make_model
from tests.support.runs import manifest_of
from workers.model.description import describe
from workers.model.library import needs_full_precision
from workers.model.runner import BlockRunner
from workers.model.stacks import cut_apart
from workers.stages.smooth import SearchScales
from workers.tensors import TensorEntry

UNLIKE = {
    "gemma2": "soft caps, a sliding window, scaled embeddings, norms of 1 + w",
    "gemma4": "K and V shared between blocks, inputs for each layer, experts beside a dense layer",
    "gpt_oss": "transposed, interleaved experts with biases; attention sinks",
    "llama4": "a tower, and experts outside transformers' interface",
    "glm_moe_dsa": "latent attention, and blocks that hand on a tuple",
    "deepseek_v4": "several residual streams, and routing by token id",
    "nemotron_h": "Mamba-2, and experts without a gate",
    "mamba2": "no attention",
    "granitemoe": "fused experts under names of their own, and a logit scale",
    "sarvam_moe": "Q, K and V saved as one tensor, and split on loading",
    "ergo": "a norm inside the mixture, after each expert",
    "opt": "learned positions and biases",
    "phi": "parallel attention and feed-forward layers, and a head with a bias",
    "blt": "a config that does not count its blocks",
}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    @cache
    def of(family):
        save_tiny_model(family, folder := tmp_path_factory.mktemp("families") / family)
        return folder

    return of


@pytest.fixture
def plan(tmp_path):
    def of(model, variant="W4A16", **keys):
        recipe = jobs.load_recipe(model=str(model), variants=variant, **{"group_size": 32} | keys)
        return jobs.dry_run(recipe, store=tmp_path / "store")

    return of


@pytest.mark.parametrize("family", UNLIKE)
def test_it_is_calibrated_and_measured_as_transformers_runs_it(family, tiny, tmp_path):
    outcome, details = try_family(tiny(family), tmp_path)
    assert outcome == "right", details


@pytest.mark.parametrize(
    ("family", "cause"),
    [
        ("dory", "does not run each of its blocks once"),
        ("inkling2_text", "other logits than running it whole"),
        ("zamba2", "its blocks share weights"),
    ],
)
def test_what_cannot_be_streamed_is_refused_at_planning(family, cause, tiny, plan):
    with pytest.raises(jobs.InputError, match=f"{cause}.* --method rtn"):
        plan(tiny(family))


def test_what_cannot_be_streamed_can_be_made_without_data(tiny, plan):
    assert "nothing is measured" in plan(tiny("dory"), method="rtn").warnings[0]


def test_a_variant_that_would_stay_mostly_unquantized_is_refused(tiny, plan):
    with pytest.raises(
        jobs.InputError, match=r"leave \d\d% of the blocks' weights unquantized, such as .*experts"
    ):
        plan(tiny("dbrx"))


def test_an_indexer_is_quantized_only_by_a_rule_that_names_it(tiny, plan):
    def quantized(**keys):
        tensors = plan(tiny("glm_moe_dsa"), **keys).variants[0].tensors
        return {t.name.split(".")[-2] for t in tensors if ".indexer." in t.name and "INT4" in t.type}

    assert quantized() == set()
    assert quantized(tensor_types=["wq_b=INT4"]) == {"wq_b"}


def test_without_a_place_to_fold_the_default_does_without_and_awq_is_refused(tiny, plan):
    planned = plan(tiny("bert"))  # Its norms feed the residual stream too.
    assert planned.variants[0].method == "standard"
    with pytest.raises(jobs.InputError, match="Pass --method imatrix"):
        plan(tiny("bert"), method="awq")


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("gemma2", {"input_layernorm+1", "pre_feedforward_layernorm+1", "self_attn.v_proj", "mlp.up_proj"}),
        ("olmo2", {"self_attn.v_proj", "mlp.up_proj"}),  # Its norms come after.
        ("gpt_oss", {"input_layernorm", "post_attention_layernorm", "self_attn.v_proj"}),  # It clamps `up`.
        ("gptj", {"ln_1", "attn.v_proj"}),  # GELU lies between its two feed-forward matrices.
    ],
)
def test_folds_are_found_where_they_change_nothing(family, expected, tiny):
    folds = describe(json.loads((tiny(family) / "config.json").read_text()), family).folds
    assert {re.split(r"\.\d+\.", fold.producer)[1] + "+1" * bool(fold.offset) for fold in folds} == expected


def test_a_model_that_asks_for_its_own_device_is_run_with_its_towers_in_place(tiny):
    assert describe(json.loads((tiny("idefics3") / "config.json").read_text()), "idefics3").has_towers


def test_awq_samples_both_kinds_of_expert_matrix(tmp_path):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 640}
    model = hollow_model(
        tmp_path / "model", {"model_type": "qwen3_moe", "num_experts": 128, **sizes}, "qwen2"
    )
    planned = make_plan(pin(jobs.load_recipe(model=str(model), variants="W4A16", eval_tokens=0)))
    graph = draft_job(planned, Cache(open_store(str(tmp_path / "store"))), "cpu").draft.graph
    searches = [node.output for node in graph.nodes.values() if isinstance(node.output, SearchScales)]
    (shared,) = [
        each for each in searches if each.norm and "experts" in each.consumers[0].values.batch.modules[0]
    ]
    stood_for = {"gate_proj": 0, "up_proj": 0}
    for consumer in shared.consumers:
        stood_for[consumer.values.batch.modules[0].rpartition(".")[2]] += consumer.stands_for
    assert stood_for == {"gate_proj": 128, "up_proj": 128}


def as_published(weights):
    """Qwen3-VL's experts are published as [experts, inputs, outputs]."""
    for name in [name for name in weights if ".experts." in name]:
        weights[name] = weights[name].mT.contiguous()


@pytest.mark.parametrize(
    ("family", "change", "written"),
    [
        ("mixtral", None, "model.layers.1.block_sparse_moe.experts.2.w2.weight"),
        ("granitemoe", None, "model.layers.1.block_sparse_moe.experts.2.down_proj.weight"),
        ("qwen3_vl_moe", as_published, "model.language_model.layers.1.mlp.experts.2.down_proj.weight"),
        ("gpt_oss", None, "model.layers.1.mlp.experts.2.w2_weight"),
    ],
)
def test_experts_are_written_under_vllms_names_however_they_were_saved(
    family, change, written, quantize, tmp_path
):
    save_tiny_model(family, folder := tmp_path / family)
    mixture = [module for module in load_model(folder).modules() if hasattr(module, "_apply_gate")][1]
    expected = mixture.down_proj[2].detach()
    if change:
        edit_weights(folder, change)
    result = quantize(folder, "W4A16", group_size=32, method="rtn", eval_tokens=0)
    ours = decoded(folder_of(result.variants[0]), written.removesuffix("weight"))[written]
    expected = expected.T if mixture.is_transposed else expected
    assert np.linalg.norm(ours - expected.numpy()) < 0.12 * expected.norm()


@pytest.mark.parametrize("seed", range(20))
def test_cutting_a_run_apart_gives_each_tensors_rows(seed):
    random = np.random.default_rng(seed)
    count, rows, columns = random.integers(1, 4, 3).tolist()
    is_transposed, is_interleaved = random.integers(2, size=2).astype(bool).tolist()
    parts = random.random((count, rows, columns), np.float32)
    run = (parts.swapaxes(0, 1) if is_interleaved else parts).reshape(-1, columns)
    run = run.T if is_transposed else run
    data = b"pad" + run.tobytes()
    entry = TensorEntry(name="run", type="F32", shape=run.shape, offset=3, size=run.nbytes)
    cuts = cut_apart(entry, "abc"[:count], is_transposed=is_transposed, is_interleaved=is_interleaved)
    for cut, part in zip(cuts, parts, strict=True):
        own = memoryview(data[cut.offset : cut.offset + cut.size])
        assert (cut.shape, bytes(cut.take_from(own) if cut.cut else own)) == (part.shape, part.tobytes())


def test_a_config_cannot_name_code_and_what_changes_no_logit_changes_no_key(model, quantize, tmp_path):
    first = quantize(model, "Q8_0")
    (model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    kernels = dict.fromkeys(
        ["attn_implementation", "_attn_implementation", "experts_implementation"], "a/kernel"
    )
    auto_map = dict.fromkeys(["AutoConfig", "AutoModelForCausalLM", "AutoTokenizer"], "own.Class")
    edit_json(
        model / "config.json", auto_map=auto_map, **kernels, transformers_version="1", eos_token_id=[1, 0]
    )
    second = quantize(model, "Q8_0")
    assert not (tmp_path / "ran").exists()
    assert second.variants[0].kl_mean == first.variants[0].kl_mean
    assert second.tasks.ran == 1  # The copy into the new release.


def test_a_model_whose_own_code_holds_other_tensors_is_made_without_data(model, plan):
    edit_weights(model, lambda weights: weights.update({"model.layers.0.own.weight": torch.ones(256, 256)}))
    edit_json(model / "config.json", auto_map={"AutoModelForCausalLM": "own.Class"})
    planned = plan(model, "W4A16", calibration=None)
    assert planned.variants[0].method == "rtn"
    assert "no place for: model.layers.0.own.weight" in planned.warnings[0]


def test_a_model_whose_tokenizer_needs_its_own_code_is_made_without_data(model, plan):
    (model / "tokenizer.json").unlink()
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    edit_json(model / "tokenizer_config.json", **own)
    planned = plan(model, "W4A16", calibration=None)
    assert planned.variants[0].method == "rtn"
    assert "need the model's own code" in planned.warnings[0]


def test_a_pattern_for_one_experts_name_drops_its_stack(model, plan):
    stacks = {"mtp.experts.gate_up_proj": torch.ones(2, 8, 4), "mtp.experts.down_proj": torch.ones(2, 4, 4)}
    edit_weights(model, lambda weights: weights.update(stacks))
    assert plan(model, drop_tensors=r"experts\.\d").dropped_tensors.keys() == stacks.keys()


def test_tables_of_integers_are_not_rounded_to_16_bits(tiny):
    config = json.loads((tiny("deepseek_v4") / "config.json").read_text())
    skeleton = describe(config, "tiny").skeleton
    kinds = {name.rpartition(".")[2] for name in needs_full_precision(skeleton.model, skeleton.saved)}
    assert "tid2eid" in kinds
    assert "gate_up_proj" not in kinds


@pytest.mark.parametrize("family", ["gemma4", "mamba2"])
def test_any_family_writes_its_own_text_as_transformers_would(family, tiny, quantize):
    result = quantize(
        tiny(family),
        "W4A16",
        method="rtn",
        group_size=32,
        calibration=None,
        eval_text=None,
        eval_tokens=128,
        gates={"skip": "top_token_agreement"},
    )
    # Text that was drawn from its 64 likeliest tokens. Random text would be at 640 or more.
    assert manifest_of(result.release).variants[0].quality.source_perplexity < 200


def test_gradients_pass_back_through_multipliers_as_in_the_whole_model(quantize, tmp_path):
    folder = make_model(tmp_path / "model", "granitemoe", logits_scaling=4.0)
    whole = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens, labels = torch.randint(640, (2, 16), generator=torch.Generator().manual_seed(0))
    rows = whole.get_input_embeddings()(tokens[None]).detach().requires_grad_()
    logits = whole(inputs_embeds=rows).logits[0]
    torch.nn.functional.cross_entropy(logits, labels, reduction="sum").backward()

    quantize(folder, "Q8_0", method="rtn", eval_tokens=0)  # Puts the weights in the store.
    planned = make_plan(pin(jobs.load_recipe(model=str(folder), method="rtn", eval_tokens=0)))
    draft = draft_job(planned, Cache(open_store(str(tmp_path / "store"))), "cpu").draft
    weights, context = draft.source_weights(planned.model.tensors), Context(draft.cache.blobs, {})
    runner = BlockRunner(planned.model.network, weights, context, torch.device("cpu"))
    states = runner.start(tokens[None].numpy())
    for block in runner.blocks([0, 1]):
        states.append(runner.step(block, states[-1]))
    ((_, head),) = runner.head_rows()
    products = runner.head_inputs(states[-1]) @ head.T
    gradient = [runner.product_gradient(products, 0, labels, logits.detach().logsumexp(-1)) @ head]
    for block in runner.blocks([1, 0]):
        gradient = runner.step_back(block, states[block], gradient)
    torch.testing.assert_close(gradient[0], rows.grad[0], rtol=1e-3, atol=1e-4)


def test_a_model_as_wide_as_a_70b_is_planned_from_its_headers(plan, tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 8, "vocab_size": 128256}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8}
    planned = plan(hollow_model(tmp_path / "model", {"model_type": "llama", **sizes, **heads}), eval_tokens=0)
    assert (planned.parameters, planned.variants[0].method) == (8_946_589_696, "standard")
