"""Small inputs that ask for endless work. Each is refused within 2 GB and 10 CPU seconds."""

import gzip
import json
import os
import resource
import zipfile

import psutil
import pyarrow
import pytest
import torch
from pyarrow import parquet

from tests.support.models import edit_json, make_model
from tests.support.runs import cli
from workers.bounded import bounded


@pytest.fixture
def refusal(tmp_path, monkeypatch):
    """Plans in a copy of this process, under caps that the system enforces."""
    monkeypatch.chdir(tmp_path)

    def run(model, *flags):
        if (pid := os.fork()) == 0:
            try:
                memory = psutil.Process().memory_info().vms + 2 * 10**9
                resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
                resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
                torch.set_num_threads(1)  # OpenMP's threads do not outlive a fork.
                result = cli("submit", "quantize", "--model", model, "--dry-run", *flags)
                (tmp_path / "ended").write_text(json.dumps([result.exit_code, result.stderr]))
            finally:
                os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0
        code, message = json.loads((tmp_path / "ended").read_text())
        assert code == 2, message
        return message

    return run


@pytest.mark.parametrize(
    ("flag", "value"), [("--drop-tensors", r"^(\w+\.?)+mtp"), ("--tensor-type", "(.*.*)*x=Q8_0")]
)
def test_a_pattern(tiny_llama, refusal, flag, value):
    assert f"{value.partition('=')[0]} takes more than the limit of 1 s of CPU time" in refusal(
        tiny_llama, flag, value
    )


TEMPLATES = {
    "{% for a in range(100000) %}{% for b in range(100000) %}{% endfor %}{% endfor %}": "1 s of CPU time",
    '{{ "ab " * 100000000 }}': "",
    "{% set n = namespace(s='ab') %}{% for _ in range(60) %}{% set n.s = n.s ~ n.s %}{% endfor %}": "",
    "{{ 'x'.center(2000000) }}": "1.0 MiB to a chat",
}


@pytest.mark.parametrize("template", TEMPLATES, ids=["loops", "product", "doubling", "output"])
def test_a_chat_template(model, refusal, template):
    (model / "chat_template.jinja").write_text(template)
    message = refusal(model)
    assert "chat template" in message and f"more than the limit of {TEMPLATES[template]}" in message


@pytest.mark.parametrize(("rows", "size"), [(64, 60_000_000), (4000, 1_000_000)])
def test_parquet_rows_that_share_one_string(tiny_llama, refusal, tmp_path, rows, size):
    column = pyarrow.DictionaryArray.from_arrays([0] * rows, ["a" * size])
    settings = {"compression": "zstd", "store_schema": False, "dictionary_pagesize_limit": 2**30}
    parquet.write_table(
        pyarrow.table({"text": column}), tmp_path / "a.parquet", write_statistics=False, **settings
    )
    assert (tmp_path / "a.parquet").stat().st_size < 10_000
    assert "more than the limit of" in refusal(tiny_llama, "--calibration", "a.parquet")


def test_a_parquet_column_that_keeps_its_dictionary(tiny_llama, refusal, tmp_path):
    column = pyarrow.DictionaryArray.from_arrays([0] * 64, ["a" * 60_000_000])
    parquet.write_table(
        pyarrow.table({"text": column}), tmp_path / "a.parquet", compression="zstd", write_statistics=False
    )
    assert "more than the limit of" in refusal(tiny_llama, "--calibration", "a.parquet")


@pytest.mark.parametrize("name", ["a.json.gz", "a.csv.gz"])
def test_millions_of_empty_values(tiny_llama, refusal, tmp_path, name):
    (tmp_path / name).write_bytes(gzip.compress(b"[" + b"[]," * 20_000_000 + b"[]]", 1))
    assert "limit of 16,777,216 values" in refusal(tiny_llama, "--calibration", name)


def test_a_workbook(tiny_llama, refusal, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as book:
        book.writestr("xl/sharedStrings.xml", bytes(70_000_000))
    assert "more than the limit of 64.0 MiB" in refusal(tiny_llama, "--calibration", "a.xlsx")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"num_hidden_layers": 1024, "num_experts": 1024}, "over the limit of 131,072 experts in all"),
        (
            {"num_hidden_layers": 1024},
            "num_hidden_layers as 1,024, and for weights of this size the limit is 64",
        ),
        ({"hidden_size": 2**25}, "hidden_size as 33,554,432, and for weights of this size the limit is"),
        ({"head_dim": 16000}, "head_dim as 16,000, and for weights of this size the limit is 1,024"),
        ({"max_position_embeddings": 2**40}, "cannot hold this model's qwen3moe.context_length"),
        ({"num_hidden_layers": 64, "num_experts": 1024}, "incomplete"),
    ],
)
def test_sizes_that_a_config_merely_declares(refusal, tmp_path, settings, cause):
    folder = make_model(tmp_path / "moe", "qwen3_moe")
    edit_json(folder / "config.json", **settings | {"num_local_experts": settings.get("num_experts", 4)})
    assert cause in refusal(folder)


def test_bounded_work_gives_its_items_and_errors_and_leaves_no_process():
    before = psutil.Process().children()
    assert list(bounded(bytes(size) for size in (0, 10**6, 1))) == [b"", bytes(10**6), b"\0"]
    with pytest.raises(ZeroDivisionError):
        list(bounded(1 / number for number in (1, 0)))
    assert next(bounded(iter(range(10**9)))) == 0
    assert psutil.Process().children() == before
