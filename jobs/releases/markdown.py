"""Writes Markdown in which other people's text stays text."""

import re
from collections.abc import Iterable, Sequence
from urllib.parse import quote

_MARKUP = re.compile(
    r"""[\\`*\[\]<>&|~$@{]
    | (?<![^\W_])_ | _(?![^\W_])    # Inside a word, as in Q4_K_M, an underscore is plain.
    | ^[-+=\#:] | \#$
    | :(?=//) | (?<=www)\.          # Would become a link.
    """,
    re.VERBOSE | re.IGNORECASE,
)


class Markdown(str):
    """Already escaped."""


def _visible(value: str) -> str:
    return "".join(char if char.isprintable() or char in "\n\t" else "\ufffd" for char in value)


def one_line(value: object) -> str:
    return _visible(" ".join(str(value).split()))


def shortened(value: str, limit: int) -> str:
    return value if len(value) <= limit else f"{value[: limit - 1]}…"


def text(value: object) -> Markdown:
    """Safe anywhere in a line: a heading, a table's cell, a list or a paragraph."""
    if isinstance(value, Markdown):
        return value
    escaped = _MARKUP.sub(r"\\\g<0>", one_line(value))
    return Markdown(re.sub(r"^(\d+)([.)])(?= |$)", r"\1\\\2", escaped))  # Would begin a numbered list.


def code(value: object) -> Markdown:
    line = one_line(value)
    # Renderers disagree on a bar inside code inside a table.
    return text(line) if not line or "`" in line or "|" in line else Markdown(f"`{line}`")


def link(path: str) -> Markdown:
    """To a file beside the page."""
    return Markdown(f"[{text(path)}]({quote(path)})")


def joined(items: Iterable[object]) -> Markdown:
    return Markdown(", ".join(map(text, items)))


def fenced(content: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", content))])
    return f"{fence}{language}\n{_visible(content).rstrip()}\n{fence}"


def bullets(items: Iterable[object]) -> str:
    return "\n".join(f"- {text(item)}" for item in items)


def table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Empty if there are no rows. A title that begins with `>` aligns its column right."""
    body: list[list[str]] = [list(map(text, row)) for row in rows]
    head = [[title.lstrip(">") for title in titles], ["--:" if t[0] == ">" else "---" for t in titles]]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [*head, *body]) if body else ""


def section(heading: str, *blocks: str) -> str:
    """Empty if all of its blocks are."""
    return page(heading, *blocks).rstrip() if any(blocks) else ""


def page(*blocks: str) -> str:
    return "\n\n".join(block for block in blocks if block) + "\n"
