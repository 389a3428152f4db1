"""A conversation's turns, tool calls and tools, in the forms that people have them, as one form."""

import json
import re
from collections.abc import Mapping
from typing import Any

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(
        ["assistant", "gpt", "chatgpt", "model", "bot", "function_call", "tool_call"], "assistant"
    ),
    **dict.fromkeys(
        ["tool", "observation", "function", "function_response", "tool_response", "ipython"], "tool"
    ),
}
SPEAKER = ("role", "from", "speaker")
REASONING = ("reasoning_content", "reasoning", "thinking")
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_PARTS = ("thinking", "reasoning", "reasoning_text")


def field_name(key: object) -> str:
    """Names ignore letter case, and a space or a dash is `_`."""
    return re.sub(r"[\s-]+", "_", str(key).strip().lower())


def is_empty(value: Any) -> bool:
    return value is None or value in ([], {}) or (isinstance(value, str) and not value.strip())


class Fields:
    """An object whose values are taken out as they are used, so that what is left can be named."""

    def __init__(self, value: Any, what: str, unused: set[str], within: str = "") -> None:
        if not isinstance(value, Mapping):
            raise ValueError(f"{what} is not an object")
        self.unused, self._within, self.names = unused, within, list(map(field_name, value))
        # pandas writes NaN, which equals nothing, for a missing value.
        given = [(field_name(key), item) for key, item in value.items() if item is not None and item == item]
        self.left: dict[str, Any] = dict(given)
        self._twice = {name for name, item in given if self.left[name] is not item}

    def __enter__(self) -> "Fields":
        return self

    def __exit__(self, *_: object) -> None:
        self.unused.update(self._within + name for name, item in self.left.items() if not is_empty(item))

    def has(self, *names: str) -> bool:
        return any(name in self.left for name in names)

    def filled(self, *names: str) -> list[str]:
        return [name for name in names if not is_empty(self.left.get(name))]

    def take(self, *names: str) -> Any:
        """The first of these that holds something, or else the first that is there."""
        name = next((name for name in self.filled(*names) or names if name in self.left), "")
        if name in self._twice:
            raise ValueError(f"it has {self._within}{name} twice")
        return self.left.pop(name, None) if name else None


def parsed(value: Any, what: str) -> Any:
    """A table's cell holds a list or an object as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"{what} is not valid JSON ({error})") from None


def listed(value: Any, what: str) -> list[Any]:
    items = [] if is_empty(value) else parsed(value, what) or []
    if isinstance(items, Mapping):
        return [items]
    if not isinstance(items, list):
        raise ValueError(f"{what} is not a list")
    return items


def are_strings(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, str) for each in value)


def _part(value: Any, unused: set[str]) -> str:
    with Fields(value, "a part of a message", unused, "content.") as part:
        kind = part.take("type")
        if kind not in (None, "refusal", *_TEXT_PARTS, *_REASONING_PARTS):
            if not part.has("text"):
                raise ValueError(f"a message has a part of type {kind}, and calibration takes only text")
            unused.add(f"content.{kind}")
        return text_of(part.take("text", "refusal", "thinking"), unused)


def text_of(content: Any, unused: set[str]) -> str:
    if are_strings(content):
        content = "\n\n".join(content)
    elif isinstance(content, list):
        content = "".join(_part(part, unused) for part in content)
    if content is None or isinstance(content, int | float):  # An answer may be a bare number, or true.
        return "" if content is None else json.dumps(content)
    if not isinstance(content, str):
        raise ValueError(f"{json.dumps(content, default=str)[:40]} stands where text should")
    return content.replace("\r\n", "\n")


def read_tool(value: Any) -> dict[str, Any]:
    """A tool's description reaches the template whole."""
    tool = parsed(value, "a tool")
    inner = Fields(tool, "a tool", set()).take("function")
    flat = {key: item for key, item in tool.items() if (key, item) != ("type", "function")}
    return {"type": "function", "function": flat if inner is None else parsed(inner, "a tool")}


def _call(value: Any, unused: set[str]) -> tuple[Any, dict[str, Any]]:
    """The row's own id of it, and what is called."""
    with Fields(parsed(value, "a tool call"), "a tool call", unused, "tool_calls.") as call:
        own_id, _ = call.take("id", "call_id"), (call.take("type"), call.take("index"))
        inner = call.take("function")
        with (
            call
            if inner is None
            else Fields(inner, "a tool call's function", unused, "tool_calls.") as function
        ):
            arguments = parsed(function.take("arguments", "parameters", "args") or {}, "`arguments`")
            if not (name := text_of(function.take("name"), unused)):
                raise ValueError("a tool call has no name")
            return own_id, {"name": name, "arguments": arguments}


def _message(turn: Fields) -> tuple[dict[str, Any], list[Any]]:
    """Also returns its calls, as they were given."""
    speaker = field_name(turn.take(*SPEAKER))
    if speaker not in _ROLES:
        raise ValueError(f"the role {speaker!r} is none of {', '.join(_ROLES)}")
    said = ("content", "value", "text", "refusal")
    if not turn.has(*said, "tool_calls", "function_call", *REASONING):
        raise ValueError(f"a turn of {speaker} has no content")
    content, calls = turn.take(*said), turn.take("tool_calls", "function_call")
    if speaker in ("function_call", "tool_call") and is_empty(calls):
        content, calls = "", content
    is_parts = isinstance(content, list) and all(
        isinstance(p, Mapping) and p.get("type") in _TEXT_PARTS for p in content
    )
    if (
        _ROLES[speaker] == "tool"
        and isinstance(content, Mapping | list | bool)
        and not (is_parts and content)
    ):
        content = json.dumps(content, ensure_ascii=False)
    parts = content if isinstance(content, list) else []
    if thoughts := [p for p in parts if isinstance(p, Mapping) and p.get("type") in _REASONING_PARTS]:
        content, turn.left[REASONING[0]] = [part for part in parts if part not in thoughts], thoughts
    message: dict[str, Any] = {"role": _ROLES[speaker], "content": text_of(content, turn.unused)}
    for name, names in (("reasoning_content", REASONING), ("name", ("name",))):
        if turn.has(*names):
            message[name] = text_of(turn.take(*names), turn.unused)
    return message, listed(calls, "a function call")


def read_turns(turns: list[Any], unused: set[str]) -> list[dict[str, Any]]:
    messages, count = [], 0
    unanswered: dict[str, Any] = {}  # Our id of each call, and the row's own.
    for value in turns:
        with Fields(value, "a turn", unused, "messages.") as turn:
            (message, calls), answered = _message(turn), turn.take("tool_call_id")
        for own_id, called in (_call(call, unused) for call in calls):
            count += 1
            ours = f"call{count:05}"  # Mistral's templates demand nine letters and digits.
            unanswered[ours] = own_id
            message.setdefault("tool_calls", []).append({"id": ours, "type": "function", "function": called})
        if message["role"] == "tool" and unanswered:
            named = (ours for ours, theirs in unanswered.items() if theirs == answered)
            message["tool_call_id"] = next(named, next(iter(unanswered)))
            del unanswered[message["tool_call_id"]]
        messages.append(message)
    return messages
