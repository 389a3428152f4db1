"""Calibration and evaluation files, as clean text or as clean rows."""

import io
import json
import posixpath
import zlib
from gzip import GzipFile
from typing import Any, NamedTuple

from cluster.errors import InputError
from cluster.sizes import format_size
from workers.data.rows import read_row
from workers.data.tables import MAX_UNPACKED_BYTES, READERS, Rows, over_limit
from workers.data.text import MAX_TEXT_BYTES, decode_text, read_file

MAX_ROW_DEPTH = 64
_OTHER_ENDINGS = (".zip", ".zst", ".bz2", ".xz", ".tar", ".tgz", ".arrow", ".xls", ".ods", ".numbers")
_UNUSED_NAMED = 12


class DataSet(NamedTuple):
    saved: bytes  # The file as it is.
    content: bytes  # Clean UTF-8: the text, or else a JSON line [place, row] for each row.
    has_rows: bool
    warnings: list[str]


def _gunzip(data: bytes, uri: str) -> bytes:
    try:
        unpacked = GzipFile(fileobj=io.BytesIO(data)).read(MAX_TEXT_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{uri} is a damaged gzip file ({error}). Copy it again.") from None
    if len(unpacked) > MAX_TEXT_BYTES:
        raise over_limit(uri, format_size(MAX_TEXT_BYTES))
    return unpacked


def _check_depth(value: Any, depth: int = 0) -> None:
    if depth == MAX_ROW_DEPTH:
        raise RecursionError
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, depth + 1)


def _cleaned(rows: Rows, uri: str, text_column: str | None, unused: set[str]) -> bytes:
    lines = io.BytesIO()
    try:
        for place, value in rows:
            try:
                if row := read_row(value, text_column, unused):
                    _check_depth(row)
                    lines.write(json.dumps([place, row], ensure_ascii=False).encode() + b"\n")
            except (ValueError, TypeError) as error:
                raise InputError(f"{uri}, {place}: {error}. Correct or remove it.") from None
            if lines.tell() > MAX_UNPACKED_BYTES:
                raise over_limit(uri, format_size(MAX_UNPACKED_BYTES))
    except RecursionError:
        raise InputError(f"{uri} is nested deeper than the limit of {MAX_ROW_DEPTH} levels.") from None
    return lines.getvalue()


def read_data_set(uri: str, what: str, text_column: str | None = None) -> DataSet:
    name, ending = posixpath.basename(uri), posixpath.splitext(uri.lower().removesuffix(".gz"))[1]
    if ending in _OTHER_ENDINGS:
        raise InputError(
            f"The {what} {uri} must be unpacked, or saved as text, JSON, JSON Lines, Parquet, CSV or .xlsx."
        )
    saved, unused = read_file(uri, what, MAX_TEXT_BYTES), set[str]()
    data = _gunzip(saved, uri) if saved.startswith(b"\x1f\x8b") else saved
    rows = READERS[ending](data, uri, text_column, unused) if ending in READERS else None
    if rows is None:
        said = f"{name} is read as plain text. If it has a header, name a column with --text-column."
        warnings = [said] if ending in READERS else []
        return DataSet(saved, decode_text(data, uri).strip("\n").encode(), False, warnings)
    content = _cleaned(rows, uri, text_column, unused)
    more = f" and {len(unused) - _UNUSED_NAMED} more" if len(unused) > _UNUSED_NAMED else ""
    named = ", ".join(each[:60] for each in sorted(unused)[:_UNUSED_NAMED]) + more
    return DataSet(saved, content, True, [f"Not used in {name}: {named}."] if unused else [])
