"""Rows of a data set, in the forms that people have them, as plain text or as one form of chat."""

import json
from collections.abc import Mapping
from typing import Any

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "model", "bot", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "ipython"], "tool"),
}
FORMS = "`text`, OpenAI `messages`, ShareGPT `conversations`, or Alpaca's `instruction` and `output`"


def _fields(value: Any, what: str) -> dict[str, Any]:
    """Keys ignore letter case. A null value is no value."""
    if not isinstance(value, Mapping):
        raise ValueError(f"{what} is not an object")
    return {str(key).strip().lower(): item for key, item in value.items() if item is not None}


def _parsed(value: Any, what: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"{what} is not valid JSON ({error})") from None


def _list(value: Any, what: str) -> list[Any]:
    items = _parsed(value or [], what)
    if isinstance(items, Mapping):
        return [items]
    if not isinstance(items, list):
        raise ValueError(f"{what} is not a list")
    return items


def _text(content: Any) -> str:
    if isinstance(content, list):
        parts = [_fields(part, "a part of a message") for part in content]
        if other := next((part.get("type") for part in parts if "text" not in part), None):
            raise ValueError(f"a message has a part of type {other}, and calibration takes only text")
        content = "".join(_text(part.get("text", "")) for part in parts)
    if not isinstance(content, str):
        raise ValueError(f"{json.dumps(content, default=str)[:40]} stands where text should")
    return content.replace("\r\n", "\n")


def _tool(value: Any) -> dict[str, Any]:
    fields = _fields(value, "a tool")
    return {"type": "function", "function": fields.get("function", value)}


def _call(value: Any, number: int) -> dict[str, Any]:
    fields = _fields(value, "a tool call")
    function = _fields(fields.get("function", fields), "a tool call's function")
    arguments = _parsed(function.get("arguments") or {}, "`arguments`")
    called = {"name": _text(function.get("name")), "arguments": arguments}
    # Mistral's templates demand nine letters and digits.
    return {"id": f"call{number:05}", "type": "function", "function": called}


def _messages(turns: list[Any]) -> list[dict[str, Any]]:
    messages, calls = [], 0
    unanswered: dict[str, Any] = {}  # Our id of each call, and the row's own.
    for turn in (_fields(turn, "a turn") for turn in turns):
        speaker = str(turn.get("role", turn.get("from"))).strip().lower()
        if speaker not in _ROLES:
            raise ValueError(f"the role {speaker!r} is none of {', '.join(_ROLES)}")
        if not turn.keys() & {"content", "value", "tool_calls"}:
            raise ValueError(f"a turn of {speaker} has no content")
        content, made = turn.get("content", turn.get("value", "")), turn.get("tool_calls")
        if speaker == "function_call":
            content, made = "", content
        if _ROLES[speaker] == "tool" and isinstance(content, Mapping):
            content = json.dumps(content, ensure_ascii=False)
        message: dict[str, Any] = {"role": _ROLES[speaker], "content": _text(content)}
        if "reasoning_content" in turn:
            message["reasoning_content"] = _text(turn["reasoning_content"])
        for given in _list(made, "a function call"):
            calls += 1
            message.setdefault("tool_calls", []).append(call := _call(given, calls))
            unanswered[call["id"]] = given.get("id")
        if message["role"] == "tool" and unanswered:
            named = (ours for ours, theirs in unanswered.items() if theirs == turn.get("tool_call_id"))
            message["tool_call_id"] = next(named, next(iter(unanswered)))
            del unanswered[message["tool_call_id"]]
        messages.append(message)
    return messages


def _alpaca(row: dict[str, Any]) -> list[dict[str, Any]]:
    if not row.keys() & {"output", "response"}:
        raise ValueError("it has an instruction and no `output`")
    parts = _text(row["instruction"]), _text(row.get("input", row.get("context", "")))
    request = "\n\n".join(filter(None, parts))
    pairs = [*_list(row.get("history"), "`history`"), [request, row.get("output", row.get("response"))]]
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise ValueError("`history` is not a list of pairs")
    turns = (turn for pair in pairs for turn in zip(("user", "assistant"), pair, strict=True))
    return [{"role": role, "content": said} for role, said in turns]


def read_row(value: Any) -> dict[str, Any]:
    """Return {"text"} or {"messages", "tools"}, or raise ValueError."""
    row = {"text": value} if isinstance(value, str) else _fields(value, "it")
    if "messages" in row or "conversations" in row:
        turns = _list(row.get("messages", row.get("conversations")), "the conversation")
    elif "instruction" in row:
        turns = _alpaca(row)
    elif "text" in row:
        return {"text": _text(row["text"]).strip("\n")}
    else:
        keys = ", ".join(list(row)[:8]) or "(none)"
        raise ValueError(f"it has only the keys {keys}. Rows must have {FORMS}")
    system = [{"role": "system", "content": row["system"]}] if row.get("system") and turns else []
    tools = [_tool(tool) for tool in _list(row.get("tools"), "`tools`")]
    return {"messages": _messages(system + turns), "tools": tools or None}
