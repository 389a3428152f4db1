"""Calibration data in the forms that people have it. The chats are model-written."""

import csv
import gzip
import io
import json
import random

import openpyxl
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


def as_csv(rows, separator=","):
    csv.writer(text := io.StringIO(), delimiter=separator).writerows(rows)
    return text.getvalue()


def as_excel(**sheets):
    book = openpyxl.Workbook(write_only=True)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(data := io.BytesIO())
    return data.getvalue()


def chat(*turns, **more):
    roles = ["user", "assistant"] * len(turns)
    messages = [
        t if isinstance(t, dict) else {"role": r, "content": t} for r, t in zip(roles, turns, strict=False)
    ]
    return {"messages": messages, "tools": None} | more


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


ALPACA = [["instruction", "input", "output"], ['Say "é";\nthen, stop', "", "a\tb"], ["Add.", "1, 2", 3]]
ASKED = [chat('Say "é";\nthen, stop', "a\tb"), chat("Add.\n\n1, 2", "3")]
TABLES = {
    "plain.csv": as_csv(ALPACA),
    "tabs.tsv": as_csv(ALPACA, "\t").encode("utf-16"),
    "german.CSV": as_csv(ALPACA, ";").encode("utf-8-sig"),
    "gaps.csv.gz": gzip.compress(
        as_csv([[], [" Instruction", "INPUT", "Output ", ""], ALPACA[1], ["", "", ""], ALPACA[2]]).encode()
    ),
    "spaced.csv": 'instruction, input, output\n"Say ""é"";\nthen, stop", , a\tb\nAdd., "1, 2", 3\n',
    "joined.csv": as_csv([*ALPACA[:2], *ALPACA[::2]]),
    "book.xlsx": as_excel(one=ALPACA[:2], two=ALPACA[::2], blank=[]),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_is_read_by_its_columns(read, name):
    assert read(name, TABLES[name]) == (ASKED, [])


def test_what_stands_around_a_table_is_named(read):
    titled = [["Text", "", ""], ["Exported, in 2026"], [], *ALPACA]
    assert read("a.csv", as_csv(titled, ";")) == (ASKED, ["Not used in a.csv: the lines above the header."])
    assert read("a.xlsx", as_excel(notes=[["Read me"]], rows=ALPACA)) == (
        ASKED,
        ["Not used in a.xlsx: the sheet notes."],
    )


def test_one_column_has_no_separator(read):
    assert read("a.csv", 'Text\na, b; c\n"d\ne"\n') == ([{"text": "a, b; c"}, {"text": "d\ne"}], [])


@pytest.mark.parametrize(
    "said",
    [
        "Nav: home | text | about",
        "See:\n| Input | Output |\n| a | b |",
        "id,question,answer",
        "=== Heading ===",
        "[1, 2]",
    ],
)
def test_no_cell_is_taken_for_a_header_or_a_formula(read, said):
    table, expected = [["text", "id"], [said, ""], ["a | b", ""]], [{"text": said}, {"text": "a | b"}]
    assert read("a.csv", as_csv(table)) == read("a.xlsx", as_excel(a=table)) == (expected, [])


def test_cells_as_other_programs_save_them(read):
    assert read("a.tsv", 'text\tid\n"Stay," he said.\t\n"Go"\t\n')[0] == [
        {"text": '"Stay," he said.'},
        {"text": '"Go"'},
    ]
    assert read("a.xlsx", as_excel(a=[["text"], ["a_x000D_\nb"]]))[0] == [{"text": "a\nb"}]
    asked, answered = (json.dumps([turn]) for turn in TURNS)
    assert read("a.csv", as_csv([["prompt", "completion"], [asked, answered]]))[0] == [chat("Q", "A")]
    assert read("a.csv", as_csv([["chat"], [json.dumps(TURNS)]]), "chat")[0] == [chat("Q", "A")]


def test_a_null_is_an_empty_cell(read):
    rows = [{"question": "Q", "answer": None, "id": 1}, {"question": None, "answer": None, "id": 2}]
    assert read("a.jsonl", lines(rows))[0] == read("a.parquet", as_parquet(rows))[0] == [chat("Q")]
    assert read("a.jsonl", lines([{"text": None, "id": 1}, {"text": "a"}]))[0] == [{"text": "a"}]


def test_a_reply_to_no_conversation_is_named(read):
    assert read("a.csv", "messages,chosen\n[],A\n") == ([], ["Not used in a.csv: chosen."])


def test_a_json_file_of_rows_is_not_taken_for_one_row(read):
    rows, expected = [{"text": "a", "role": "prompter"}, {"text": "b"}], [{"text": "a"}, {"text": "b"}]
    for document in (rows, {"prompt": "How these were made", "data": rows}):
        assert read("a.json", json.dumps(document))[0] == expected


def test_any_cells_come_back_from_a_table(read):
    rng = random.Random(0)
    for separator in ",;\t|":
        cells = [
            "x" + "".join(rng.choices('ab ,;\t|"\n\u2028é', k=rng.randrange(9))) + "y" for _ in range(200)
        ]
        table = as_csv([["text", "id"], *([cell, ""] for cell in cells)], separator)
        assert read("a.csv", table) == ([{"text": cell} for cell in cells], [])


def test_prose_that_is_called_a_table_is_still_read_as_text(tmp_path):
    (tmp_path / "a.csv").write_text(
        prose := "It was a dark night, and the rain fell in torrents.\nFine\nThen it stopped."
    )
    found = read_data_set(str(tmp_path / "a.csv"), "file")
    assert (found.content.decode(), found.warnings) == (
        prose,
        ["a.csv is read as plain text. If it has a header, name a column with --text-column."],
    )


NEWS = [
    {"article": f"Report {number} of the day.", "highlights": "In short.", "id": "7"} for number in range(20)
]


@pytest.mark.parametrize("ending", ["jsonl", "parquet", "csv", "xlsx"])
def test_a_column_of_any_name_is_read_on_request(planned, ending):
    table = [list(NEWS[0]), *(list(row.values()) for row in NEWS)]
    data = {
        "jsonl": lines(NEWS),
        "parquet": as_parquet(NEWS),
        "csv": as_csv(table),
        "xlsx": as_excel(a=table),
    }[ending]
    with pytest.raises(InputError, match=r"article, highlights, id\. Name the one .* --text-column"):
        planned(f"news.{ending}", data)
    with pytest.raises(InputError, match="no column artcle"):
        planned(f"news.{ending}", data, text_column="artcle")
    plan = planned(f"news.{ending}", data, text_column="Article")
    assert plan.calibrations[0].texts[0].decode() == "".join(row["article"] + "\n\n" for row in NEWS)
    assert plan.warnings[0] == f"Not used in news.{ending}: highlights, id."


SYSTEM, TURNS = {"role": "system", "content": "S"}, chat("Q", "A")["messages"]
THOUGHT = chat("Q", TURNS[1] | {"reasoning_content": "R"})
CALL = {"name": "weather", "arguments": {"city": "Bern"}}
CALLED = chat(
    "Q",
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "call00001", "type": "function", "function": CALL}],
    },
    {"role": "tool", "content": "[1]", "name": "weather", "tool_call_id": "call00001"},
    tools=[{"type": "function", "function": TOOL}],
)
ROWS = {
    "completions": ({"prompt": "Q", "completion": "A"}, chat("Q", "A"), ""),
    "completions as turns": ({"prompt": TURNS[:1], "completion": TURNS[1:]}, chat("Q", "A"), ""),
    "prompts alone": ({"prompt": "Q", "max_tokens": 9}, chat("Q"), "max_tokens"),
    "questions": ({"Question": "Q", "Answer": 0}, chat("Q", "0"), ""),
    "OpenOrca": ({"system_prompt": "S", "question": "Q", "response": "A"}, chat(SYSTEM, *TURNS), ""),
    "Dolly": (
        {"instruction": "Q", "context": "C", "response": "A", "category": "x"},
        chat("Q\n\nC", "A"),
        "category",
    ),
    "an empty input": (
        {"instruction": "Q", "input": "", "context": "C", "output": "A"},
        chat("Q\n\nC", "A"),
        "",
    ),
    "Alpaca with its text": ({"instruction": "Q", "output": "A", "text": "### Q"}, chat("Q", "A"), "text"),
    "history": ({"query": "Q", "response": "A", "history": [["q", "a"]]}, chat("q", "a", "Q", "A"), ""),
    "preferences": ({"prompt": "Q", "chosen": TURNS, "rejected": "B"}, chat("Q", "A"), "rejected"),
    "preferences after a system turn": (
        {"prompt": "Q", "chosen": [SYSTEM, *TURNS]},
        chat(SYSTEM, *TURNS),
        "",
    ),
    "LLaMA-Factory's preferences": (
        {"conversations": TURNS[:1], "chosen": {"from": "gpt", "value": "A"}},
        chat("Q", "A"),
        "",
    ),
    "OpenAI's preferences": (
        {"input": {"messages": TURNS[:1]}, "preferred_output": TURNS[1:], "non_preferred_output": TURNS[1:]},
        chat("Q", "A"),
        "non_preferred_output",
    ),
    "OpenAI's responses": ({"body": {"instructions": "S", "input": "Q"}}, chat(SYSTEM, TURNS[0]), ""),
    "Nemotron": ({"input": TURNS[:1], "output": "A", "reasoning": "off"}, chat("Q", "A"), "reasoning"),
    "SQuAD": (
        {"question": "Q", "context": "C", "answers": {"text": ["A", "B"], "answer_start": [1, 2]}},
        chat("Q\n\nC", "A\n\nB"),
        "content.answer_start",
    ),
    "BoolQ": ({"question": "Q", "answer": True}, chat("Q", "true"), ""),
    "lists in step": ({"question": ["q", "Q"], "answer": ["a", "A"]}, chat("q", "a", "Q", "A"), ""),
    "LIMA": ({"conversations": ["Q", "A"]}, chat("Q", "A"), ""),
    "Capybara": ({"conversation": [{"input": "Q", "output": "A"}]}, chat("Q", "A"), ""),
    "pandas' NaN": ({"instruction": "Q", "input": float("nan"), "output": "A"}, chat("Q", "A"), ""),
    "labels beside text": (
        {"text": "T", "query": "NO", "target": 0, "conversation": "c1", "body": {"a": 1}, "ID": 1, "id": 2},
        {"text": "T"},
        "body, conversation, id, query, target",
    ),
    "labels beside a chat": (
        {"messages": TURNS, "documents": "some", "functions": "none"},
        chat("Q", "A"),
        "documents, functions",
    ),
    "Anthropic's thinking": (
        {
            "messages": [
                TURNS[0],
                TURNS[1]
                | {"content": [{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "A"}]},
            ]
        },
        THOUGHT,
        "",
    ),
    "LMSYS": ({"conversation": TURNS}, chat("Q", "A"), ""),
    "a bare chat": (TURNS, chat("Q", "A"), ""),
    "a batch": (
        {"custom_id": "1", "body": {"model": "m", "messages": TURNS}},
        chat("Q", "A"),
        "body.model, custom_id",
    ),
    "code": ({"content": "x = 1"}, {"text": "x = 1"}, ""),
    "vLLM's reasoning": ({"messages": [TURNS[0], TURNS[1] | {"reasoning": "R"}]}, THOUGHT, ""),
    "gpt-oss's thinking": (
        {"messages": [TURNS[0], TURNS[1] | {"thinking": "R", "weight": 1}]},
        THOUGHT,
        "messages.weight",
    ),
    "a column of reasoning": ({"question": "Q", "reasoning": "R", "answer": "A"}, THOUGHT, ""),
    "a refusal": (
        {"messages": [TURNS[0], {"role": "assistant", "content": None, "refusal": "A"}]},
        chat("Q", "A"),
        "",
    ),
    "switches": (
        {"messages": TURNS, "chat_template_kwargs": {"x": 1}},
        chat("Q", "A", variables={"x": 1}),
        "",
    ),
    "OpenAI's functions": (
        {
            "functions": [TOOL],
            "messages": [
                TURNS[0],
                {"role": "assistant", "function_call": CALL},
                {"role": "function", "name": "weather", "content": [1]},
            ],
        },
        CALLED,
        "",
    ),
}


@pytest.mark.parametrize("form", ROWS)
def test_each_field_is_used_or_named(read, form):
    row, expected, unused = ROWS[form]
    assert read("a.jsonl", lines([row] * 2)) == (
        [expected] * 2,
        [f"Not used in a.jsonl: {unused}."] if unused else [],
    )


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
