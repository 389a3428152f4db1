"""llama.cpp must make of a picture, with our mmproj file, what transformers makes of it."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support.models import edit_weights
from tests.support.runs import DATA_FREE, gguf_bytes
from tests.support.towers import (
    SEEING,
    embeddings_by_llama_cpp,
    embeddings_by_transformers,
    make_seeing_model,
    noise_for,
)
from workers.containers.gguf.mmproj import TOWERS
from workers.containers.gguf.mmproj.tower import CHANGES

CLOSE = 5e-3  # In F16.


@pytest.fixture
def error_of(quantize, llama_cpp, tmp_path):
    """The root mean square of the embeddings' difference, as a share of their own."""

    def measure(folder, model_type, **keys):
        (variant,) = quantize(folder, "Q8_0", **DATA_FREE, **keys).variants
        files = variant.files[0], noise_for(model_type), variant.shared_files[0]
        expected = embeddings_by_transformers(folder, model_type)
        found = embeddings_by_llama_cpp(llama_cpp, *files, tmp_path).reshape(-1, *expected.shape)[-1]
        if model_type == "gemma4":  # Build 9222 differs by a factor for each token. The plan warns of that.
            found *= np.linalg.norm(expected, axis=1, keepdims=True) / np.linalg.norm(found, axis=1)[:, None]
        return np.linalg.norm(found - expected) / np.linalg.norm(expected)

    return measure


def test_every_tower_has_a_tiny_model():
    assert SEEING.keys() == TOWERS.keys()


@pytest.mark.parametrize("model_type", SEEING)
def test_image_embeddings_match_transformers(model_type, error_of, tmp_path):
    folder = make_seeing_model(tmp_path / "model", model_type)
    assert error_of(folder, model_type) < CLOSE


@pytest.mark.parametrize(
    ("model_type", "change", "wrong"),
    [
        ("gemma3", "plus one", CHANGES["none"]),
        ("qwen3_vl", "second frame", CHANGES["first frame"]),
        ("gemma4", "channels first", lambda matrix: matrix.reshape(len(matrix), 3, 4, 4)),
    ],
)
def test_leaving_out_a_change_would_show(model_type, change, wrong, error_of, tmp_path, monkeypatch):
    monkeypatch.setitem(CHANGES, change, wrong)
    assert error_of(make_seeing_model(tmp_path / "model", model_type), model_type) > 10 * CLOSE


def test_a_tower_is_the_same_under_its_published_names_and_todays(quantize, tmp_path):
    def renamed(weights):
        for name in [name for name in weights if "vision_tower." in name]:
            rest = name.partition("vision_tower.")[2]
            was_nested = rest.startswith("vision_model.")
            rest = rest.removeprefix("vision_model.") if was_nested else f"vision_model.{rest}"
            weights[f"vision_tower.{rest}"] = weights.pop(name)

    first = make_seeing_model(tmp_path / "first", "gemma3")
    edit_weights(second := Path(shutil.copytree(first, tmp_path / "second")), renamed)
    made = [quantize(each, "Q8_0", **DATA_FREE).variants[0].shared_files[0] for each in (first, second)]
    assert gguf_bytes(made[0]) == gguf_bytes(made[1])
