"""Calibration and evaluation files: text, JSON, JSON Lines or Parquet, gzipped or not."""

import io
import json
import zlib
from collections.abc import Iterator
from gzip import GzipFile
from typing import Any, NamedTuple

from cluster.errors import InputError
from cluster.sizes import format_size
from workers.data.chats import read_row
from workers.data.text import MAX_TEXT_BYTES, decode_text, read_file

MAX_ROW_DEPTH = 64
_JSON_ENDINGS = (".json", ".jsonl", ".ndjson")
_OTHER_ENDINGS = (".zip", ".zst", ".bz2", ".xz", ".tar", ".arrow")
_TOO_LARGE = f"unpacks to more than the limit of {format_size(MAX_TEXT_BYTES)}. Give a part of it."


class DataSet(NamedTuple):
    saved: bytes  # The file as it is.
    content: bytes  # Clean UTF-8: the text, or else a JSON line [place, row] for each row.
    has_rows: bool


def _gunzip(data: bytes, uri: str) -> bytes:
    try:
        unpacked = GzipFile(fileobj=io.BytesIO(data)).read(MAX_TEXT_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{uri} is a damaged gzip file ({error}). Copy it again.") from None
    if len(unpacked) > MAX_TEXT_BYTES:
        raise InputError(f"{uri} {_TOO_LARGE}")
    return unpacked


def _without_padding(value: Any) -> Any:
    """Parquet gives every row the keys of all the others, as None."""
    if isinstance(value, dict):
        return {key: _without_padding(item) for key, item in value.items() if item is not None}
    return [_without_padding(item) for item in value] if isinstance(value, list) else value


def _parquet_rows(data: bytes, uri: str) -> Iterator[tuple[str, Any]]:
    import pyarrow.parquet

    size, number, limit = 0, 0, 4 * MAX_TEXT_BYTES
    try:
        for batch in pyarrow.parquet.ParquetFile(io.BytesIO(data)).iter_batches(batch_size=64):
            if (size := size + batch.nbytes) > limit:
                raise InputError(f"{uri} unpacks to over {format_size(limit)}. Give a part of it.")
            for row in batch.to_pylist():
                yield f"row {(number := number + 1)}", _without_padding(row)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{uri} is not a sound Parquet file ({error}). Copy it again.") from None


def _loads(text: str, uri: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        cause = getattr(error, "msg", error)
        raise InputError(f"{uri}, line {line}, is not valid JSON ({cause}). Correct or remove it.") from None
    except RecursionError:
        raise InputError(f"{uri} is nested deeper than the limit of {MAX_ROW_DEPTH} levels.") from None


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _json_rows(text: str, uri: str, is_lines: bool) -> Iterator[tuple[str, Any]]:
    """People save either form under either ending."""
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if len(lines) != 1 and (not lines or _is_json(lines[0][1]) or (is_lines and not _is_json(text))):
        return ((f"line {number}", _loads(line, uri, number)) for number, line in lines)
    document = _loads(text, uri, 1)
    if isinstance(document, dict):
        document = document.get("data", [document])
    rows = document if isinstance(document, list) else [document]
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _check_depth(value: Any, depth: int = 0) -> None:
    if depth == MAX_ROW_DEPTH:
        raise ValueError(f"it is nested deeper than the limit of {MAX_ROW_DEPTH} levels")
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, depth + 1)


def _cleaned(rows: Iterator[tuple[str, Any]], uri: str) -> Iterator[bytes]:
    for place, value in rows:
        try:
            row = read_row(value)
            _check_depth(row)
            if row.get("text", "").strip() or row.get("messages"):
                yield json.dumps([place, row], ensure_ascii=False).encode() + b"\n"
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"{uri}, {place}: {error}. Correct or remove it.") from None


def read_data_set(uri: str, what: str) -> DataSet:
    name = uri.lower().removesuffix(".gz")
    if name.endswith(_OTHER_ENDINGS):
        raise InputError(f"The {what} {uri} must be unpacked: give text, JSON, JSON Lines or Parquet.")
    saved = read_file(uri, what, MAX_TEXT_BYTES)
    data = _gunzip(saved, uri) if saved.startswith(b"\x1f\x8b") else saved
    if name.endswith(".parquet"):
        rows = _parquet_rows(data, uri)
    elif name.endswith(_JSON_ENDINGS):
        rows = _json_rows(decode_text(data, uri), uri, not name.endswith(".json"))
    else:
        return DataSet(saved, decode_text(data, uri).strip("\n").encode(), has_rows=False)
    return DataSet(saved, b"".join(_cleaned(rows, uri)), has_rows=True)
