"""From data files to the text and windows that a job calibrates on."""

import gzip
import json

import pytest

from cluster.errors import InputError
from cluster.store import open_store
from tests.support.data_sets import (
    AS_OBJECT,
    CITIES,
    TEMPLATE,
    THOUGHT,
    TOOL,
    as_parquet,
    lines,
    openai,
    sharegpt,
)
from tests.support.models import edit_json
from tests.support.runs import manifest_of
from tests.support.vocabularies import CALIBRATION_TEXT
from workers.data.datasets import read_data_set
from workers.stages.tokenize import share_windows

AS_STRING = TEMPLATE.replace("ARGUMENTS", "{{ ' ' + c.function.arguments }}")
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
        ("a.jsonl", CLEAN + '{"article": "x"}', "line 13: it has only the keys article.*--text-column"),
        ("a.jsonl", lines([openai("x", lambda _: "{city")] * 2), "line 1: `arguments` is not valid JSON"),
        ("a.json", '[{"messages": [{"role": "narrator"}]}]', "row 1: the role 'narrator'"),
        (
            "a.json",
            '[{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}]',
            "takes only text",
        ),
        ("a.json", '[{"conversations": [{"from": "human", "said": "x"}]}]', "a turn of human has no content"),
        ("a.json", '["\\ud800"]', "row 1: .*surrogate"),
        ("a.json", "[" * 10**5, "nested deeper"),
        ("a.json", "[]", "Too little calibration text"),
        ("a.txt.gz", gzip.compress(b"x" * 999, mtime=0)[:-9], "damaged gzip"),
        ("a.json", '[{"text": "a", "Text": "b"}]', "has text twice"),
        ("a.csv", "text,id\na,b,1\n", "line 2, has more cells than the header"),
        ("a.csv", 'text,id\nok,1\n"open,2\nnext,3\n', "line 3, has a stray or unclosed double quote"),
        ("a.csv", "text,Text\na,b\n", "two columns called text"),
        ("a.csv", "text\nZürich".encode("cp1252"), "line 2, is not valid Unicode"),
        ("a.xlsx", "text", "not a sound Excel file"),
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


@pytest.mark.parametrize("reasoning", ["They ask about Zürich", "让我想想"])
def test_what_a_template_leaves_out_is_named(planned, model, reasoning):
    rows = [openai(city) for city in CITIES] + [THOUGHT | {"chat_template_kwargs": {"mood": "calm"}}]
    edit_json(
        model / "tokenizer_config.json",
        chat_template="{{ mood }}{{ messages | map(attribute='content') | join }}",
    )
    plan = planned("a.jsonl", lines(rows).replace('"R"', f'"{reasoning}"'))
    assert plan.calibrations[0].texts[0].endswith(b"calmQA")
    assert (
        "leaves out reasoning, tool calls, tools in 13 of the 13 chats taken from a.jsonl" in plan.warnings[0]
    )


def test_settings_that_do_nothing_are_warned_of(planned, tmp_path):
    (tmp_path / "types.txt").write_text("# None yet.\n")
    plan = planned("a.txt", CALIBRATION_TEXT, tensor_type_file=str(tmp_path / "types.txt"), text_column="a")
    assert plan.warnings[:2] == [
        "The type file types.txt holds no rule.",
        "No data file has columns, so `text_column` is not used.",
    ]


def test_a_small_gzip_cannot_unpack_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("workers.data.datasets.MAX_TEXT_BYTES", 1000)
    (tmp_path / "a.gz").write_bytes(gzip.compress(b"x" * 1001))
    with pytest.raises(InputError, match="unpacks to more than the limit"):
        read_data_set(str(tmp_path / "a.gz"), "file")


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
