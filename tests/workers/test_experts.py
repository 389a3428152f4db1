"""What the loop over experts tells those who watch it."""

import pytest
import torch

from tests.workers.test_forward_costs import random_model, window


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text"])
def test_an_expert_knows_whether_it_has_the_windows_first_token(family):
    def flags(tokens):
        with random_model(family) as model, torch.no_grad():
            model(tokens)
        layers = model.named_modules()
        return {
            name: layer.reads_first_token for name, layer in layers if hasattr(layer, "reads_first_token")
        }

    alone, whole = flags(window(64)[:, :1]), flags(window(64))
    assert {name for name, flag in whole.items() if flag} == alone.keys() < whole.keys()
