"""Rows and files of calibration data. The chats are model-written."""

import csv
import io
import json

import openpyxl
import pyarrow
from pyarrow import parquet

TOOL = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.tool_call_id }}\n{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.id }} {{ c.function.name }}ARGUMENTS{% endfor %}<|im_end|>{% endfor %}"
)
AS_OBJECT = TEMPLATE.replace(
    "ARGUMENTS", "{% for k, v in c.function.arguments.items() %} {{ k }}={{ v }}{% endfor %}"
)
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


SYSTEM, TURNS = {"role": "system", "content": "S"}, chat("Q", "A")["messages"]
THOUGHT = chat("Q", TURNS[1] | {"reasoning_content": "R"})
