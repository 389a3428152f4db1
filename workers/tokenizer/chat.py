"""Finds a model's chat templates, and renders them in a sandbox."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import PurePosixPath
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from cluster.errors import InputError
from workers.data.text import decode_text, parse_json_object

TEMPLATES_FOLDER = "additional_chat_templates"
# Some templates print today's date, which would make every night's calibration a new one.
_FIXED_DATE = datetime(2025, 1, 1)


def read_chat_templates(files: Mapping[str, bytes], tokenizer_config: dict[str, Any]) -> dict[str, str]:
    """Templates by name. The usual one is called `default`."""
    found = tokenizer_config.get("chat_template")
    if "chat_template.jinja" in files:
        found = decode_text(files["chat_template.jinja"], "chat_template.jinja")
    elif not found and "chat_template.json" in files:
        found = parse_json_object(files["chat_template.json"], "chat_template.json").get("chat_template")
    named = (
        {"default": found}
        if isinstance(found, str)
        else {item["name"]: item["template"] for item in found or []}
    )
    for path in sorted(path for path in files if path.startswith(f"{TEMPLATES_FOLDER}/")):
        named[PurePosixPath(path).stem] = decode_text(files[path], path)
    return {re.sub(r"\W", "_", name, flags=re.ASCII): str(template) for name, template in named.items()}


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.cache
def _compile(template: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals.update(raise_exception=_refuse, strftime_now=_FIXED_DATE.strftime)
    # `generation` only marks the assistant's text for training, so any plain block can stand in for it.
    return environment.from_string(
        re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", template)
    )


def _render(template: str, **variables: Any) -> str:
    try:
        return _compile(template).render(**variables)
    except Exception as error:  # A template is a program, and can raise anything.
        raise ValueError(f"{type(error).__name__}: {error}") from None


def render_chat(
    template: str, messages: Sequence[Mapping[str, Any]], special_texts: Mapping[str, Any]
) -> str:
    """The prompt after which the assistant speaks."""
    try:
        return _render(template, messages=messages, add_generation_prompt=True, **special_texts)
    except ValueError as error:
        raise InputError(
            f"The model's chat template fails on a plain chat ({error}). "
            "Correct it, or pass --calibration and --eval-text files."
        ) from None


def _with_arguments_as_text(message: Mapping[str, Any]) -> Mapping[str, Any]:
    def as_text(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [call | {"function": as_text(call["function"])} for call in message.get("tool_calls", [])]
    return {**message, "tool_calls": calls} if calls else message


def render_conversation(template: str, chat: Mapping[str, Any], special_texts: Mapping[str, str]) -> str:
    """A finished chat, with its tools. Raises ValueError with what the template raised."""
    render = functools.partial(
        _render, template, tools=chat["tools"], add_generation_prompt=False, **special_texts
    )
    try:
        return render(messages=chat["messages"])
    except ValueError:  # Some templates take a call's arguments only as a string.
        return render(messages=[_with_arguments_as_text(message) for message in chat["messages"]])
