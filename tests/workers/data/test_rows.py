"""Rows in the forms of well-known data sets and APIs. Each field is used or named."""

import json
import random

import pytest

from cluster.errors import InputError
from tests.support.data_sets import (
    SYSTEM,
    THOUGHT,
    TOOL,
    TURNS,
    as_parquet,
    chat,
    lines,
    openai,
    sharegpt,
)
from workers.data.datasets import read_data_set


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
