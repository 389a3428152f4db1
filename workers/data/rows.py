"""A row of a data set as plain text or as a chat, by the names of its fields."""

from collections.abc import Collection, Container, Iterable, Mapping
from typing import Any

from workers.data.chats import (
    REASONING,
    SPEAKER,
    Fields,
    are_strings,
    field_name,
    is_empty,
    listed,
    parsed,
    read_tool,
    read_turns,
    text_of,
)

# Where a row has several names for one thing, the first that is filled counts.
_CONVERSATION = ("messages", "conversations", "conversation")
_PREFERRED = ("chosen", "preferred_output")
_REQUEST = ("instruction", "prompt", "question", "query", "problem", "input", "inputs", "user")
_CONTEXT = ("input", "context")
_REPLY = (
    "output",
    "response",
    "completion",
    "chosen",
    "solution",
    "answer",
    "answers",
    "outputs",
    "targets",
    "target",
    "assistant",
)
_SYSTEM = ("system", "system_prompt", "system_message", "instructions")
_TEXT = ("text", "content")
_SWITCHES = "chat_template_kwargs"
_KNOWN = {*_CONVERSATION, *_PREFERRED, *_REQUEST, *_CONTEXT, *_REPLY, *_SYSTEM, *_TEXT, *REASONING}
_KNOWN |= {_SWITCHES, "tools", "functions", "history", "documents", "body"}
_EFFORTS = ("on", "off", "true", "false", "low", "medium", "high")  # Some sets' `reasoning` is a setting.


def is_read(name: str, text_column: str | None) -> bool:
    return field_name(name) in _KNOWN or field_name(name) == field_name(text_column or "text")


def _has_pair(names: Container[str]) -> bool:
    return any(name in names for name in _REQUEST) and any(name in names for name in _REPLY)


def is_header(cells: Collection[str], text_column: str | None) -> bool:
    """Whether rows under these names could be read."""
    names = set(map(field_name, cells))
    return _has_pair(names) or not names.isdisjoint(
        [*_CONVERSATION, *_PREFERRED, *_TEXT, "prompt", field_name(text_column or "text")]
    )


def no_text_in(names: Collection[str], text_column: str | None) -> str:
    asked = f"no column {text_column}, and " if text_column else ""
    return (
        f"it has {asked}only the keys {', '.join(list(names)[:12])[:300] or '(none)'}. "
        "Name the one that holds the text with --text-column, or give `text`, `messages`, `conversations`, "
        "`prompt` and `completion`, or `instruction` and `output`"
    )


def is_conversation(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, Mapping) and any(field_name(key) in SPEAKER for key in first)


def _turns(value: Any, role: str) -> list[Any]:
    """A prompt or a completion may be a turn or a list of turns itself. SQuAD's answers are an object."""
    value = [value] if isinstance(value, Mapping) else value
    return value if is_conversation(value) else [{"role": role, "content": "" if value is None else value}]


def _pairs(pairs: Iterable[Any]) -> list[Any]:
    return [turn for asked, said in pairs for turn in _turns(asked, "user") + _turns(said, "assistant")]


def _exchange(row: Fields) -> list[Any]:
    """Earlier pairs, a request, and the reply if there is one."""
    pairs = listed(row.take("history"), "`history`")
    if not (is_conversation(pairs) or all(isinstance(pair, list) and len(pair) == 2 for pair in pairs)):
        raise ValueError("`history` is not a list of pairs")
    earlier = pairs if is_conversation(pairs) else _pairs(pairs)
    request, reply = row.take(*_REQUEST), row.take(*_REPLY)
    if are_strings(request) and are_strings(reply) and len(request) == len(reply):
        return earlier + _pairs(zip(request, reply, strict=True))
    if not is_conversation(request):
        parts = request, row.take(*_CONTEXT)
        request = "\n\n".join(filter(None, (text_of(part, row.unused) for part in parts)))
    if is_empty(request) and is_empty(reply):
        return earlier
    asked, answered = _turns(request, "user"), [] if reply is None else _turns(reply, "assistant")
    thoughts = [name for name in row.filled(*REASONING) if str(row.left[name]).lower() not in _EFFORTS]
    if answered and thoughts and not is_conversation(reply):
        answered[0]["reasoning_content"] = row.take(*thoughts)
    whole = read_turns(answered, set()) if len(answered) > 1 else []
    if whole and all(turn in whole for turn in read_turns(asked, set())):
        asked = []  # Sets of preferences repeat the prompt in `chosen`.
    return [*earlier, *asked, *answered]


def _conversation(row: Fields) -> list[Any]:
    """Its items may be turns, bare strings or whole exchanges. A preferred reply may stand apart."""
    turns = listed(row.take(*_CONVERSATION), "the conversation")
    if are_strings(turns):
        turns = [{"role": ("user", "assistant")[n % 2], "content": said} for n, said in enumerate(turns)]
    elif not is_conversation(turns):
        exchanges, turns = turns, []
        for value in exchanges:
            with Fields(value, "a turn", row.unused, "messages.") as exchange:
                turns += _exchange(exchange) if _has_pair(exchange.left) else [value]
    if turns and row.filled(*_PREFERRED) and read_turns(turns[-1:], set())[0]["role"] != "assistant":
        turns += _turns(row.take(*_PREFERRED), "assistant")
    return turns


def _take_list(row: Fields, name: str) -> list[Any]:
    """Under a name as common as `documents`, what is no list is some other thing."""
    return listed(row.take(name), f"`{name}`") if str(row.left.get(name))[:1] in ("[", "{") else []


def _chat(row: Fields, turns: list[Any]) -> dict[str, Any]:
    system = row.take(*_SYSTEM)
    messages = read_turns(turns, row.unused)
    if messages and not is_empty(system):
        (own,) = read_turns([{"role": "system", "content": system}], row.unused)
        messages = messages if messages[0] == own else [own, *messages]
    tools = list(map(read_tool, listed(row.take("tools"), "`tools`") or _take_list(row, "functions")))
    variables = parsed(row.take(_SWITCHES) or {}, f"`{_SWITCHES}`")
    if not isinstance(variables, Mapping):
        raise ValueError(f"`{_SWITCHES}` is not an object")
    if documents := _take_list(row, "documents"):
        variables = {**variables, "documents": documents}
    return {"messages": messages, "tools": tools or None} | ({"variables": variables} if variables else {})


def _column(row: Fields, name: str) -> dict[str, Any]:
    value = row.take(name)
    return _chat(row, value) if is_conversation(value) else {"text": text_of(value, row.unused).strip("\n")}


def _read(row: Fields, text_column: str | None) -> dict[str, Any]:
    if text_column and field_name(text_column) in row.names:
        return _column(row, field_name(text_column))
    if row.filled("messages", "conversations") or (row.filled("conversation") and not row.filled(*_TEXT)):
        return _chat(row, _conversation(row))
    # Alpaca's `text` is its chat in some other model's template. Elsewhere, `query` or `user` are labels.
    if row.filled("text") and not (row.filled("instruction") and row.filled(*_REPLY)):
        return _column(row, "text")
    if row.filled("content") and not (row.filled(*_REQUEST) and row.filled(*_REPLY)):
        return _column(row, "content")
    if _has_pair(row.names) or row.filled("prompt", "input"):
        return _chat(row, _exchange(row))
    if row.filled("chosen"):
        return _column(row, "chosen")
    if is_header(row.names, text_column) or not row.filled(*row.left):
        return {}
    raise ValueError(no_text_in(row.left, text_column))


def read_row(value: Any, text_column: str | None, unused: set[str]) -> dict[str, Any]:
    """Return {"text"}, or {"messages", "tools"} and perhaps "variables", or nothing for an empty row.

    Adds to `unused` the names of the fields that were left. Raises ValueError.
    """
    if isinstance(value, str) or is_conversation(value):
        value = {"text": value} if isinstance(value, str) else {"messages": value}
    with Fields(value, "it", unused) as outer:
        if isinstance(outer.left.get("input"), Mapping) and outer.has("preferred_output"):  # OpenAI's DPO.
            outer.left |= Fields(outer.take("input"), "`input`", unused).left
        # A file for OpenAI's or vLLM's batch runner wraps each request.
        if not isinstance(outer.left.get("body"), Mapping) or is_header(outer.left, text_column):
            row = _read(outer, text_column)
        else:
            with Fields(outer.take("body"), "its body", unused, "body.") as body:
                row = _read(body, text_column)
    return row if row.get("text", "").strip() or row.get("messages") else {}
