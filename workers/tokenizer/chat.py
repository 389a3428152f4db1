"""Renders chats through transformers, whose templates run in a sandbox. We add the bounds."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from cluster.errors import InputError
from cluster.sizes import format_size
from workers.bounded import OverLimit, bounded

Message = Mapping[str, Any]
MAX_ADDED_CHARACTERS = 2**20  # To a chat's own, which a template may repeat a few times.
_REPEATS = 8
_SECONDS_FOR_EACH_CHAT = 0.02
# Some templates print today's date, which would make every night's calibration a new one.
_FIXED_DATE = datetime(2025, 1, 1)
_PROBE = "Is this text kept?"


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    variables: Mapping[str, Any] = field(default_factory=dict)  # Such as `tools` and `add_generation_prompt`.


def _apply(loaded: Any, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
    try:
        return loaded.apply_chat_template(list(messages), tokenize=False, **variables)
    except MemoryError:
        raise
    except Exception as error:  # A template is a program, and can raise anything.
        raise ValueError(f"{type(error).__name__}: {str(error)[:500]}") from None


def _with_parts(message: Message) -> Message:
    text = message.get("content")
    return {**message, "content": [{"type": "text", "text": text}]} if isinstance(text, str) else message


def _with_arguments_as_text(message: Message) -> Message:
    def as_text(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [call | {"function": as_text(call["function"])} for call in message.get("tool_calls", [])]
    return {**message, "tool_calls": calls} if calls else message


def _within_limit(text: str, given: object) -> str:
    if len(text) > MAX_ADDED_CHARACTERS and len(text) > MAX_ADDED_CHARACTERS + _REPEATS * len(str(given)):
        raise OverLimit(f"adds more than the limit of {format_size(MAX_ADDED_CHARACTERS)} to a chat")
    return text


def _keeps_text(loaded: Any, message: Message) -> bool:
    try:
        text = _apply(loaded, [message], {})
    except ValueError:
        return False
    return _PROBE in _within_limit(text, message)


def _rendered(loaded: Any, chats: Sequence[Chat]) -> Iterator[str]:
    # transformers has no setting for the date, and passes no function on to a template.
    with patch("transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda: _FIXED_DATE)):
        # A processor's template may want content as a list of parts, and drop a string in silence.
        probe = {"role": "user", "content": _PROBE}
        wants_parts = not _keeps_text(loaded, probe) and _keeps_text(loaded, _with_parts(probe))
        for chat in chats:
            messages = list(map(_with_parts, chat.messages)) if wants_parts else chat.messages
            try:
                text = _apply(loaded, messages, chat.variables)
            except ValueError:  # Some templates take a call's arguments only as a string.
                text = _apply(loaded, list(map(_with_arguments_as_text, messages)), chat.variables)
            yield _within_limit(text, chat)


def render(loaded: Any, chats: Sequence[Chat]) -> Iterator[str]:
    """Raises ValueError with what the template raised. It starts a process, so give it many chats at once."""
    import jinja2.ext  # noqa: F401  Once, and not in each such process.

    try:
        yield from bounded(_rendered(loaded, chats), _SECONDS_FOR_EACH_CHAT) if chats else ()
    except OverLimit as error:
        raise InputError(f"The model's chat template {error}. Correct the template.") from None
