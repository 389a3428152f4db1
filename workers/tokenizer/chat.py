"""Renders chats through transformers, whose templates run in a sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

Message = Mapping[str, Any]
# Some templates print today's date, which would make every night's calibration a new one.
_FIXED_DATE = datetime(2025, 1, 1)
_PROBE = "Is this text kept?"


def _apply(loaded: Any, messages: Sequence[Message], **variables: Any) -> str:
    # transformers has no setting for the date, and passes no function on to a template.
    clock = patch("transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda: _FIXED_DATE))
    try:
        with clock:
            return loaded.apply_chat_template(list(messages), tokenize=False, **variables)
    except Exception as error:  # A template is a program, and can raise anything.
        raise ValueError(f"{type(error).__name__}: {error}") from None


def _with_parts(message: Message) -> Message:
    text = message.get("content")
    return {**message, "content": [{"type": "text", "text": text}]} if isinstance(text, str) else message


def _with_arguments_as_text(message: Message) -> Message:
    def as_text(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [call | {"function": as_text(call["function"])} for call in message.get("tool_calls", [])]
    return {**message, "tool_calls": calls} if calls else message


def _keeps_text(loaded: Any, message: Message) -> bool:
    try:
        return _PROBE in _apply(loaded, [message])
    except ValueError:
        return False


def render(loaded: Any, messages: Sequence[Message], **variables: Any) -> str:
    """Raises ValueError with what the template raised."""
    # A processor's template may want content as a list of parts, and drop a string in silence.
    probe = {"role": "user", "content": _PROBE}
    if not _keeps_text(loaded, probe) and _keeps_text(loaded, _with_parts(probe)):
        messages = [_with_parts(message) for message in messages]
    try:
        return _apply(loaded, messages, **variables)
    except ValueError:  # Some templates take a call's arguments only as a string.
        return _apply(loaded, [_with_arguments_as_text(message) for message in messages], **variables)
