"""Calibration data in the forms that people have it. The chats are model-written."""

import gzip
import json
import random

import pyarrow
import pytest
from pyarrow import parquet

import jobs
from cluster.errors import InputError
from cluster.store import open_store
from jobs.planner.plan import make_plan
from jobs.planner.request import pin
from tests.support.models import CALIBRATION_TEXT, edit_json
from tests.support.runs import manifest_of
from workers.data.datasets import read_data_set
from workers.stages.tokenize import share_windows

TOOL = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.tool_call_id }}\n{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.id }} {{ c.function.name }}ARGUMENTS{% endfor %}<|im_end|>{% endfor %}"
)
AS_OBJECT = TEMPLATE.replace(
    "ARGUMENTS", "{% for k, v in c.function.arguments.items() %} {{ k }}={{ v }}{% endfor %}"
)
AS_STRING = TEMPLATE.replace("ARGUMENTS", "{{ ' ' + c.function.arguments }}")
CITIES = [f"Zürich {number}" for number in range(12)]


def openai(city, arguments=json.dumps):
    call = {
        "id": "x1",
        "type": "function",
        "function": {"name": "weather", "arguments": arguments({"city": city})},
    }
    messages = [
        {"role": "user", "content": [{"type": "text", "text": f"Rain in {city}?"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "x1", "content": "dry"},
        {"role": "assistant", "content": "No."},
    ]
    return {"messages": messages, "tools": [{"type": "function", "function": TOOL}]}


def sharegpt(city):
    call = json.dumps({"name": "weather", "arguments": {"city": city}})
    turns = {"human": f"Rain in {city}?", "function_call": call, "Observation": "dry", "GPT": "No."}
    return {
        "Conversations": [{"from": who, "value": said} for who, said in turns.items()],
        "tools": json.dumps([TOOL]),
    }


def lines(rows):
    return "\n".join(json.dumps(row, ensure_ascii=False) for row in rows) + "\n"


def as_parquet(rows):
    parquet.write_table(pyarrow.Table.from_pylist(rows), sink := pyarrow.BufferOutputStream())
    return sink.getvalue().to_pybytes()


@pytest.fixture
def rendered(model, tmp_path):
    edit_json(model / "tokenizer_config.json", chat_template=AS_OBJECT)

    def text_of(name, data):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        recipe = jobs.load_recipe(
            model=str(model), calibration=str(tmp_path / name), window_tokens=32, eval_tokens=0
        )
        return make_plan(pin(recipe)).calibrations[0].texts[0].decode()

    return text_of


CLEAN = lines(map(openai, CITIES))
FORMS = {
    "objects.jsonl": lines(openai(city, dict) for city in CITIES),
    "sharegpt.json": json.dumps([sharegpt(city) for city in CITIES], indent=1),
    "sharegpt.parquet": as_parquet([sharegpt(city) for city in CITIES]),
    "CHATS.JSONL.GZ": gzip.compress(CLEAN.encode()),
    "windows.jsonl": ("\n" + CLEAN.replace("\n", "\r\n\r\n")).encode("utf-8-sig"),
    "wide.jsonl": CLEAN.encode("utf-16"),
    "lines.json": CLEAN,
    "array.jsonl": json.dumps([openai(city) for city in CITIES], indent=1),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_the_same_chats_gives_the_same_text(rendered, name):
    text = rendered(name, FORMS[name])
    assert text == rendered("clean.jsonl", CLEAN)
    assert json.dumps(TOOL) in text
    assert "call00001 weather city=Zürich 11<|im_end|><|im_start|>tool call00001\ndry" in text


def test_a_template_that_wants_arguments_as_a_string_gets_them(rendered, model):
    edit_json(model / "tokenizer_config.json", chat_template=AS_STRING)
    assert 'weather {"city": "Zürich 3"}' in rendered("chats.jsonl", FORMS["objects.jsonl"])


def test_alpaca_and_text_rows(rendered):
    text = rendered(
        "a.json",
        json.dumps([{"instruction": "Add.", "input": "1, 2", "output": "3"}, {"text": "word " * 99}]),
    )
    assert text.startswith(
        "<|im_start|>user \nAdd.\n\n1, 2<|im_end|><|im_start|>assistant \n3<|im_end|>word word"
    )


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.jsonl", CLEAN + "\n{oops}\n", r"a.jsonl, line 14, is not valid JSON"),
        ("a.jsonl", CLEAN + '{"prompt": "x"}', "line 13: it has only the keys prompt"),
        ("a.jsonl", lines([openai("x", lambda _: "{city")] * 2), "line 1: `arguments` is not valid JSON"),
        ("a.json", '[{"messages": [{"role": "narrator"}]}]', "row 1: the role 'narrator'"),
        (
            "a.json",
            '[{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}]',
            "takes only text",
        ),
        ("a.json", '[{"conversations": [{"from": "human", "text": "x"}]}]', "a turn of human has no content"),
        ("a.json", '["\\ud800"]', "row 1: .*surrogate"),
        ("a.json", "[" * 10**5, "nested deeper"),
        ("a.json", "[]", "Too little calibration text"),
        ("a.txt.gz", gzip.compress(b"x" * 999, mtime=0)[:-9], "damaged gzip"),
        ("a.parquet", "PAR1", "not a sound Parquet file"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_file_or_row_is_named(rendered, name, data, cause):
    with pytest.raises(InputError, match=cause):
        rendered(name, data)


def test_a_row_that_the_template_refuses_is_named(rendered, model):
    edit_json(model / "tokenizer_config.json", chat_template="{{ raise_exception('No tools') if tools }}")
    with pytest.raises(InputError, match=r"chats.jsonl, line 1: the chat template refuses it .*No tools"):
        rendered("chats.jsonl", CLEAN)


def test_a_small_gzip_cannot_unpack_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("workers.data.datasets.MAX_TEXT_BYTES", 1000)
    (tmp_path / "a.gz").write_bytes(gzip.compress(b"x" * 1001))
    with pytest.raises(InputError, match="unpacks to more than the limit"):
        read_data_set(str(tmp_path / "a.gz"), "file")


def test_damaged_rows_are_read_or_refused_and_never_crash(tmp_path):
    rng, values = random.Random(0), [None, 1, "", "x", [], [1], [[]], {}, {"text": 1}, True]

    def damaged(value):
        if rng.random() < 0.06:
            return rng.choice(values)
        if isinstance(value, dict):
            return {key: damaged(item) for key, item in value.items()}
        return [damaged(item) for item in value] if isinstance(value, list) else value

    outcomes = set()
    for _ in range(400):
        (tmp_path / "a.json").write_text(json.dumps([damaged(rng.choice([openai, sharegpt])("x"))]))
        try:
            outcomes.add(read_data_set(str(tmp_path / "a.json"), "file").has_rows)
        except InputError:
            outcomes.add(False)
    assert outcomes == {True, False}


def test_windows_are_shared_by_weight_as_far_as_files_have_them():
    assert share_windows(8, [99, 99], [3, 1]) == [6, 2]
    assert share_windows(8, [2, 99, 0], [3, 1, 1]) == [2, 6, 0]
    assert share_windows(8, [99, 99], [1000, 1]) == [7, 1]


def test_sets_mix_by_weight_and_only_chats_follow_the_template(model, quantize, s3_uri, tmp_path):
    edit_json(model / "tokenizer_config.json", chat_template=AS_OBJECT)
    open_store(s3_uri).write("chats.jsonl.gz", [FORMS["CHATS.JSONL.GZ"]])
    (prose := tmp_path / "prose.txt").write_text(CALIBRATION_TEXT)
    mixed = {"type": "Q4_0", "name": "mixed", "calibration": {str(prose): 1, f"{s3_uri}/chats.jsonl.gz": 3}}

    def calibrations():
        result = quantize(
            model, mixed, "Q4_0", method="imatrix", eval_tokens=0, parse_special=False, shard_windows=8
        )
        return [variant.calibration for variant in manifest_of(result.release).variants]

    chats, plain = calibrations()
    assert (chats.tokens, chats.tokens_by_file, plain.special_tokens_parsed) == (512, [128, 384], False)
    edit_json(model / "tokenizer_config.json", chat_template=AS_OBJECT.replace("system", "tools"))
    assert [new == old for new, old in zip(calibrations(), (chats, plain), strict=True)] == [False, True]
