import json

import pytest

import jobs
from jobs.planner.plan import make_plan
from jobs.planner.request import pin
from tests.support.data_sets import (
    AS_OBJECT,
)
from tests.support.models import edit_json
from workers.data.datasets import read_data_set


@pytest.fixture
def planned(model, tmp_path):
    edit_json(model / "tokenizer_config.json", chat_template=AS_OBJECT)

    def plan(name, data, **keys):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        keys = {"calibration": str(tmp_path / name), "window_tokens": 32, "eval_tokens": 0} | keys
        return make_plan(pin(jobs.load_recipe(model=str(model), **keys)))

    return plan


@pytest.fixture
def rendered(planned):
    return lambda *file, **keys: planned(*file, **keys).calibrations[0].texts[0].decode()


@pytest.fixture
def read(tmp_path):
    """A file's rows, and its warnings."""

    def run(name, data, text_column=None):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        found = read_data_set(str(tmp_path / name), "file", text_column)
        return [json.loads(line)[1] for line in found.content.split(b"\n")[:-1]], found.warnings

    return run
