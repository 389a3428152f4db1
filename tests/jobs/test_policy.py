import pytest

import jobs
from tests.support.models import make_model
from tests.support.runs import cli


@pytest.fixture
def plan(tmp_path):
    def tensors(model, variant="Q4_K_M", **keys):
        recipe = jobs.load_recipe(model=str(model), variants=variant, **keys)
        return {t.name: t for t in jobs.dry_run(recipe, store=tmp_path / "store").variants[0].tensors}

    return tensors


def test_a_pin_wins_and_moves_nothing_else(tiny_llama, plan):
    plain, pinned = plan(tiny_llama), plan(tiny_llama, tensor_types=["FFN_DOWN=q4_k", "ffn_down=Q8_0"])
    assert [name for name in plain if plain[name].type != pinned[name].type] == ["blk.1.ffn_down.weight"]
    assert pinned["blk.1.ffn_down.weight"].rule == "rule FFN_DOWN=Q4_K"


def test_a_type_file_as_people_save_it(tiny_llama, plan, tmp_path):
    (tmp_path / "types.txt").write_text(
        "# Pins\nattn_q = q8_0  attn_k=F16\n\n", encoding="utf-16", newline="\r\n"
    )
    from_file = plan(tiny_llama, tensor_type_file=str(tmp_path / "types.txt"))
    assert from_file == plan(tiny_llama, tensor_types=["attn_q=Q8_0", "attn_k=F16"]) != plan(tiny_llama)


def test_a_catch_all_cannot_override_protection_but_a_name_can(tiny_llama, plan):
    caught = plan(tiny_llama, "NVFP4", tensor_types=".*=nvfp4")
    assert [caught[f"{name}.weight"].type for name in ("output", "token_embd", "output_norm")] == [
        "Q6_K",
        "F16",
        "F32",
    ]
    assert "does not name it" in caught["output.weight"].rule
    assert plan(tiny_llama, "Q8_0", tensor_types=".*=nvfp4")["output.weight"].type == "Q8_0"
    named = plan(tiny_llama, "NVFP4", tensor_types=[r"^output\.weight=nvfp4", "token_embd=nvfp4"])
    assert named["output.weight"].type == named["token_embd.weight"].type == "NVFP4"
    assert "output.scale" in named
    assert "token_embd.scale" not in named


def test_the_plan_shows_each_fallback_and_the_true_bits(tmp_path):
    folder = make_model(tmp_path / "narrow", hidden_size=288)
    lines = cli(
        "submit", "quantize", "--model", folder, "--dry-run", "--verbose", "--store", tmp_path / "store"
    ).stdout.splitlines()
    query = next(line for line in lines if line.startswith("blk.0.attn_q.weight"))
    assert "Q5_0" in query
    assert query.endswith("fallback: Q4_K needs a multiple of 256 columns, not 288")
    assert float(next(line for line in lines if line.startswith("Q4_K_M ")).split()[3]) > 5.5


def test_a_router_stays_f32_unless_a_rule_names_it(plan, tmp_path):
    folder, router = make_model(tmp_path / "moe", "qwen3_5_moe_text"), "blk.0.ffn_gate_inp.weight"
    caught = plan(folder, tensor_types=[".*=Q4_0"])
    assert {
        caught[f"blk.0.{name}"].type
        for name in ("ffn_gate_inp.weight", "ssm_a", "ssm_dt.bias", "ssm_conv1d.weight")
    } == {"F32"}
    assert "does not name it" in caught[router].rule
    assert plan(folder, tensor_types="ffn_gate_inp=F16")[router].type == "F16"
