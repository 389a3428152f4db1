"""A row of a data set as plain text or as a chat, by the names of its fields."""

from collections.abc import Collection, Mapping
from typing import Any

from workers.data.chats import (
    REASONING,
    SPEAKER,
    Fields,
    field_name,
    is_empty,
    listed,
    parsed,
    read_tool,
    read_turns,
    text_of,
)

# Where a row has several names for one thing, the first that is filled counts.
_CONVERSATION = ("messages", "conversations", "conversation", "chosen")
_REQUEST = ("instruction", "prompt", "question", "query", "problem", "input", "inputs", "user")
_CONTEXT = ("input", "context")
_REPLY = (
    "output",
    "response",
    "completion",
    "chosen",
    "solution",
    "answer",
    "outputs",
    "targets",
    "target",
    "assistant",
)
_SYSTEM = ("system", "system_prompt", "system_message")
_TOOLS = ("tools", "functions")
_TEXT = ("text", "content")
_SWITCHES = "chat_template_kwargs"
_KNOWN = {*_CONVERSATION, *_REQUEST, *_CONTEXT, *_REPLY, *_SYSTEM, *_TOOLS, *_TEXT, *REASONING}
_KNOWN |= {_SWITCHES, "history", "documents", "body"}


def is_read(name: str, text_column: str | None) -> bool:
    return field_name(name) in _KNOWN or field_name(name) == field_name(text_column or "text")


def is_header(cells: Collection[str], text_column: str | None) -> bool:
    """Whether rows under these names could be read."""
    names = set(map(field_name, cells))
    is_pair = not (names.isdisjoint(_REQUEST) or names.isdisjoint(_REPLY))
    return is_pair or not names.isdisjoint(
        [*_CONVERSATION, *_TEXT, "prompt", field_name(text_column or "text")]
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
    """A prompt or a completion may be a list of turns itself."""
    return value if is_conversation(value) else [{"role": role, "content": "" if value is None else value}]


def _exchange(row: Fields) -> list[Any]:
    """Earlier pairs, a request, and the reply if there is one."""
    pairs = listed(row.take("history"), "`history`")
    if not (is_conversation(pairs) or all(isinstance(pair, list) and len(pair) == 2 for pair in pairs)):
        raise ValueError("`history` is not a list of pairs")
    earlier = (
        pairs
        if is_conversation(pairs)
        else [t for q, a in pairs for t in _turns(q, "user") + _turns(a, "assistant")]
    )
    request, reply = row.take(*_REQUEST), row.take(*_REPLY)
    if not is_conversation(request):
        parts = request, row.take(*_CONTEXT)
        request = "\n\n".join(filter(None, (text_of(part, row.unused) for part in parts)))
    if is_empty(request) and is_empty(reply):
        return earlier
    asked, answered = _turns(request, "user"), [] if reply is None else _turns(reply, "assistant")
    if answered and not is_conversation(reply) and not is_empty(reasoning := row.take(*REASONING)):
        answered[0]["reasoning_content"] = reasoning
    if len(answered) > 1 and read_turns(answered[: len(asked)], set()) == read_turns(asked, set()):
        asked = []  # Sets of preferences repeat the prompt in `chosen`.
    return [*earlier, *asked, *answered]


def _chat(row: Fields, turns: list[Any]) -> dict[str, Any]:
    system = row.take(*_SYSTEM)
    messages = read_turns(turns, row.unused)
    if messages and not is_empty(system):
        (own,) = read_turns([{"role": "system", "content": system}], row.unused)
        messages = messages if messages[0] == own else [own, *messages]
    tools = [read_tool(tool) for tool in listed(row.take(*_TOOLS), "`tools`")]
    variables = parsed(row.take(_SWITCHES) or {}, f"`{_SWITCHES}`")
    if not isinstance(variables, Mapping):
        raise ValueError(f"`{_SWITCHES}` is not an object")
    if documents := listed(row.take("documents"), "`documents`"):
        variables = {**variables, "documents": documents}
    return {"messages": messages, "tools": tools or None} | ({"variables": variables} if variables else {})


def _read(row: Fields, text_column: str | None) -> dict[str, Any]:
    def filled(*names: str) -> bool:
        return any(not is_empty(row.left.get(name)) for name in names)

    if text_column and row.has(column := field_name(text_column)):
        if is_conversation(value := row.take(column)):
            return _chat(row, value)
        is_paragraphs = isinstance(value, list) and all(isinstance(each, str) for each in value)
        return {"text": text_of("\n\n".join(value) if is_paragraphs else value, row.unused).strip("\n")}
    is_pair = row.has(*_REQUEST) and row.has(*_REPLY)
    if filled(*_CONVERSATION[:-1]):
        return _chat(row, listed(row.take(*_CONVERSATION[:-1]), "the conversation"))
    # Many sets have a `text` that is their chat in some other model's template.
    if (is_pair and filled(*_REQUEST) and filled(*_REPLY)) or (is_pair and not filled(*_TEXT)):
        return _chat(row, _exchange(row))
    if row.has(*_TEXT):
        return {"text": text_of(row.take(*_TEXT), row.unused).strip("\n")}
    if row.has("prompt"):
        return _chat(row, _exchange(row))
    if row.has("chosen"):
        chosen = row.take("chosen")
        return _chat(row, chosen) if is_conversation(chosen) else {"text": text_of(chosen, row.unused)}
    if row.has(*_CONVERSATION) or not filled(*row.left):
        return {}
    raise ValueError(no_text_in(row.left, text_column))


def read_row(value: Any, text_column: str | None, unused: set[str]) -> dict[str, Any]:
    """Return {"text"}, or {"messages", "tools"} and perhaps "variables", or nothing for an empty row.

    Adds to `unused` the names of the fields that were left. Raises ValueError.
    """
    if isinstance(value, str) or is_conversation(value):
        value = {"text": value} if isinstance(value, str) else {"messages": value}
    with Fields(value, "it", unused) as outer:
        # A file for OpenAI's or vLLM's batch runner wraps each request.
        if not isinstance(outer.left.get("body"), Mapping):
            row = _read(outer, text_column)
        else:
            with Fields(outer.take("body"), "its body", unused, "body.") as body:
                row = _read(body, text_column)
    return row if row.get("text", "").strip() or row.get("messages") else {}
