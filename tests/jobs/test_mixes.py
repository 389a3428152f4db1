"""Every mix that bears one of llama.cpp's names must give each tensor llama-quantize's type."""

import numpy as np
import pytest

from benchmarks import llama_cpp as judge
from jobs import load_recipe
from jobs.planner.plan import make_plan
from jobs.planner.request import pin
from jobs.policy.mixes import MIXES, WIDE_ENDED
from tests.support.families import MODELS as FAMILIES
from tests.support.models import make_model
from workers.containers.gguf.families import READ_BACK
from workers.containers.gguf.imatrix import Imatrix

SHARED = [name for name in MIXES if name not in ("NVFP4", "MXFP4", "F16", "BF16", "F32")]
MODELS = {
    "one query per key": {"num_hidden_layers": 18, "num_key_value_heads": 4, "intermediate_size": 256},
    "like 70B": {"num_hidden_layers": 80, "num_key_value_heads": 1, "intermediate_size": 256},
    "narrow and tied": {
        "num_hidden_layers": 9,
        "hidden_size": 96,
        "num_key_value_heads": 1,
        "tie_word_embeddings": True,
    },
    "gpt2": {"architecture": "gpt2", "num_hidden_layers": 9, "n_inner": 256},
    "eight experts": {"architecture": "qwen3_moe", "num_experts": 8},
    "delta net and shared experts": {
        "architecture": "qwen3_5_moe_text",
        "num_hidden_layers": 8,
        "layer_types": None,
    },
}
# llama-quantize counts only the blocks that have a matrix, and takes its ratio of heads from the first.
HYBRIDS = {
    "few values and few mlps": {
        "architecture": "nemotron_h",
        "num_key_value_heads": 1,
        "layers_block_type": ["linear_attention", "mlp", "full_attention"] * 9,
    },
    "80 blocks, and no 70B": {"architecture": "qwen3", "num_hidden_layers": 80, "intermediate_size": 32},
}
A_FEW = ["IQ2_M", "IQ3_XS", "Q2_K", "Q3_K_M", "Q4_K_M", "IQ4_XS", "MXFP4_MOE"]
WIDE_ENDS = ["--output-tensor-type", "q8_0", "--token-embedding-type", "q8_0"]


def plan(folder, variants, **keys):
    return make_plan(pin(load_recipe(model=str(folder), variants=variants, eval_tokens=0, **keys)))


def hollow_gguf(folder, path):
    """A dry run reads only the header."""
    full = plan(folder, "F32", text_only=True)
    with path.open("wb") as file:
        file.write(full.variants[0].files[0].header)
        file.truncate(full.variants[0].size)
    return full


def quantized_types(variant):
    return {
        name: tensor.type for name, tensor in variant.tensors.items() if tensor.type not in ("F32", "BF16")
    }


@pytest.mark.parametrize(
    "name", [*HYBRIDS, *(n for n, m in FAMILIES.items() if m.get("architecture", "llama") not in READ_BACK)]
)
def test_each_familys_types_are_llama_quantizes_from_either_source(name, llama_cpp, tmp_path):
    folder, gguf = make_model(tmp_path / "model", **(HYBRIDS | FAMILIES)[name]), tmp_path / "full.gguf"
    hollow_gguf(folder, gguf)
    plans = (plan(source, A_FEW, method="rtn", text_only=True).variants for source in (folder, gguf))
    for from_folder, from_gguf in zip(*plans, strict=True):
        theirs = judge.quantized_types(gguf, from_folder.name)
        if from_folder.name == "MXFP4_MOE":  # Build 9222 takes these for experts. Newer ones do not.
            theirs |= {name: "Q8_0" for name in theirs if name.endswith(("k_b.weight", "v_b.weight"))}
        assert quantized_types(from_folder) == quantized_types(from_gguf) == theirs, from_folder.name


@pytest.mark.parametrize("name", MODELS)
def test_types_are_llama_quantizes(name, llama_cpp, tmp_path):
    folder = make_model(tmp_path / "model", **MODELS[name])
    full = hollow_gguf(folder, tmp_path / "full.gguf")
    sums = {
        name: np.ones((len(stack), stack[0].shape[-1]), np.float32)
        for name, stack in full.variants[0].tensor_map.stacks.items()
    }
    imatrix = tmp_path / "imatrix.gguf"
    imatrix.write_bytes(Imatrix(sums, {name: rows[:, 0] for name, rows in sums.items()}, 1, 1).to_gguf())

    for keys, options, mixes in [
        ({"imatrix": str(imatrix)}, ["--imatrix", imatrix], SHARED),
        ({"method": "rtn"}, [], ["Q4_0", "Q5_0", "IQ4_XS", "IQ4_NL"]),
        ({"method": "rtn", "pure": True}, ["--pure"], ["Q4_0", "IQ4_NL"]),
    ]:
        for variant in plan(folder, mixes, **keys).variants:
            ends = WIDE_ENDS if variant.name in WIDE_ENDED else []
            mix = WIDE_ENDED.get(variant.name, variant.name)
            theirs = judge.quantized_types(tmp_path / "full.gguf", mix, *options, *ends)
            assert quantized_types(variant) == theirs, (variant.name, keys)
