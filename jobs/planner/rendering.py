"""Turns a data file's rows into text through the model's chat template, and names what that leaves out."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from cluster.errors import InputError
from jobs.planner.request import Inputs
from workers.stages.tokenize import CHARACTERS_PER_TOKEN
from workers.tokenizer import SourceTokenizer
from workers.tokenizer.chat import Chat

_SAMPLED_ROWS = 16
_PHRASE = re.compile(r"\w(?:[\w ]{0,60}\w)?")
# A row may set a template's variables, but not how transformers renders it.
_OWN_ARGUMENTS = ("chat_template", "conversation", "messages", "tokenize", "return_assistant_tokens_mask")

Renderer = Callable[[], SourceTokenizer]  # Called only if there are chats.


class Rendered(NamedTuple):
    text: bytes
    has_chats: bool
    warning: str | None = None


def _chat(row: dict[str, Any]) -> Chat:
    variables = {key: value for key, value in row.get("variables", {}).items() if key not in _OWN_ARGUMENTS}
    return Chat(row["messages"], {"tools": row["tools"]} | variables)


def _texts(inputs: Inputs, renderer: Renderer, rows: Sequence[list[Any]], path: str) -> list[str]:
    chats = [_chat(row) for _, row in rows if "messages" in row]
    if chats and not renderer().chat_templates:
        raise InputError(
            f"{path} holds chats, and {inputs.request.source.id} has no chat template. "
            "Give plain text, or name a column with --text-column."
        )
    rendered, texts = renderer().render_chats(chats) if chats else iter(()), []
    for place, row in rows:
        try:
            texts.append(row["text"] + "\n\n" if "text" in row else next(rendered))
        except ValueError as error:
            raise InputError(
                f"{path}, {place}: the chat template refuses it ({error}). Correct or remove it."
            ) from None
    return texts


def _parts(row: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """What each part of a chat is called, and text that its rendering should hold."""
    for tool in row["tools"] or ():
        if isinstance(function := tool["function"], dict):
            yield "tools", str(function.get("name", ""))
    for document in row.get("variables", {}).get("documents", ()):
        yield "documents", str(document.get("text", "") if isinstance(document, dict) else document)
    for message in row["messages"]:
        yield f"{message['role']} turns", message["content"]
        yield "reasoning", message.get("reasoning_content", "")
        yield "speakers' names", message.get("name", "") if message["role"] != "tool" else ""
        yield from (("tool calls", call["function"]["name"]) for call in message.get("tool_calls", ()))


def _left_out(row: dict[str, Any], text: str) -> set[str]:
    """A template may escape or trim what it keeps, so one plain phrase of each part is looked for."""
    longest = ((part, max(_PHRASE.findall(said[:2000]), key=len, default="")) for part, said in _parts(row))
    return {part for part, phrase in longest if phrase not in text}


def render_file(inputs: Inputs, renderer: Renderer, path: str, tokens: int, *, spread: bool) -> Rendered:
    """Of many rows, only enough for `tokens` are rendered: evenly spaced if `spread`, else the first."""
    file = inputs.request.texts[path]
    content = inputs.contents[file.content]
    if not file.has_rows:
        return Rendered(content, False)
    lines = content.split(b"\n")[:-1]
    # Templates may leave out much of a row, such as its tools.
    sample = _texts(inputs, renderer, list(map(json.loads, lines[:_SAMPLED_ROWS])), path)
    typical = sum(map(len, sample)) / max(len(sample), 1)
    count = min(len(lines), 1 + int(tokens * CHARACTERS_PER_TOKEN / max(typical, 1)))
    step = len(lines) / max(count, 1) if spread else 1
    rows = [json.loads(lines[int(number * step)]) for number in range(count)]
    texts = sample if count == len(lines) == len(sample) else _texts(inputs, renderer, rows, path)
    lost = [_left_out(row, text) for (_, row), text in zip(rows, texts, strict=True) if "messages" in row]
    warning = None
    if parts := sorted(set().union(*lost)):
        share = f"{sum(map(bool, lost)):,} of the {len(lost):,} chats taken from {file.name}"
        warning = f"The model's chat template leaves out {', '.join(parts)} in {share}."
    return Rendered("".join(texts).encode(), bool(lost), warning)
