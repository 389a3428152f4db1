"""Every mix that bears one of llama.cpp's names must give each tensor llama-quantize's type."""

import numpy as np
import pytest

from benchmarks import llama_cpp as judge
from jobs import load_recipe
from jobs.planner.plan import make_plan
from jobs.planner.request import pin
from jobs.policy.mixes import MIXES
from tests.support.models import make_model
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


def plan(folder, variants, **keys):
    return make_plan(pin(load_recipe(model=str(folder), variants=variants, eval_tokens=0, **keys)))


@pytest.mark.parametrize("name", MODELS)
def test_types_are_llama_quantizes(name, llama_cpp, tmp_path):
    folder = make_model(tmp_path / "model", **MODELS[name])
    full = plan(folder, "F32")
    with (tmp_path / "full.gguf").open("wb") as file:  # A dry run reads only the header.
        file.write(full.variants[0].files[0].header)
        file.truncate(full.variants[0].size)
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
            theirs = judge.quantized_types(tmp_path / "full.gguf", variant.name, *options)
            ours = {
                tensor.slot.name: tensor.type for tensor in variant.tensors.values() if tensor.type != "F32"
            }
            assert ours == theirs, (variant.name, keys)
