"""The rows of JSON, Parquet, CSV and Excel files, each with its place for messages.

A reader adds to `unused` whatever of a file it passes over.
"""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any
from zipfile import ZipFile

from cluster.errors import InputError
from cluster.sizes import format_size
from workers.bounded import OverLimit, bounded
from workers.data.chats import field_name, is_empty
from workers.data.rows import is_conversation, is_header, is_read, no_text_in
from workers.data.text import MAX_TEXT_BYTES, decode_text

Rows = Iterator[tuple[str, Any]]
Reader = Callable[[bytes, str, str | None, set[str]], Rows | None]
MAX_VALUES = 2**24
MAX_UNPACKED_BYTES = 2**30
MAX_WORKBOOK_BYTES = 2**26  # Unpacked.
_LINES_ABOVE_A_HEADER = 20
_SEPARATORS = "\0,;\t|"  # No text holds the first, so under a header of one column it parts nothing.
_COLUMN_NAME = re.compile(r"[^\W\d][\w.-]{0,30}( \w{1,20})?")
_NOT_SPACE = re.compile(r"\S")


def over_limit(uri: str, limit: str) -> InputError:
    return InputError(f"{uri} unpacks to more than the limit of {limit}. Give a part of it.")


def _check_values(uri: str, count: int) -> None:
    """A value takes far more memory than the two or three bytes that spell it."""
    if count > MAX_VALUES:
        raise over_limit(uri, f"{MAX_VALUES:,} values and lines")


def _in_document(document: Any, line: int, text_column: str | None, unused: set[str]) -> Rows:
    if (
        isinstance(document, dict)
        and isinstance(document.get("data"), list)
        and not is_header(document, text_column)
    ):
        unused.update(field_name(key) for key in document if key != "data")
        document = document["data"]
    if isinstance(document, list) and not is_conversation(document):
        return ((f"row {number}", row) for number, row in enumerate(document, 1))
    return iter([(f"line {line}", document)])


def json_rows(data: bytes, uri: str, text_column: str | None, unused: set[str]) -> Rows:
    """One value after another, which covers both a JSON file and JSON Lines."""
    text, decoder, line, start, end = decode_text(data, uri), json.JSONDecoder(), 1, 0, 0
    _check_values(uri, sum(map(text.count, "[{,\n")))
    while found := _NOT_SPACE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            document, end = decoder.raw_decode(text, start)
        except ValueError as error:
            met = getattr(error, "lineno", line)
            where = f"line {line}" if met <= line + 1 else f"line {met}"  # A cut line fails on the next.
            cause = getattr(error, "msg", error)
            raise InputError(f"{uri}, {where}, is not valid JSON ({cause}). Correct or remove it.") from None
        yield from _in_document(document, line, text_column, unused)


def _without_padding(value: Any) -> Any:
    """Parquet gives every row the keys of all the others, as None."""
    if isinstance(value, dict):
        return {key: _without_padding(item) for key, item in value.items() if item is not None}
    return [_without_padding(item) for item in value] if isinstance(value, list) else value


def _size_of(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_size_of, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str | bytes) else 0


def parquet_rows(data: bytes, uri: str, text_column: str | None, unused: set[str]) -> Rows:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data), pre_buffer=False)
        names, size = file.schema_arrow.names, 0
        if not is_header(names, text_column) and "body" not in names:
            raise InputError(f"{uri}: {no_text_in(names, text_column)}.")
        columns = [name for name in names if is_read(name, text_column)]
        unused.update(field_name(name) for name in names if name not in columns)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        chunks = (group.column(number) for group in groups for number in range(group.num_columns))
        _check_values(uri, sum(c.num_values for c in chunks if c.path_in_schema.split(".")[0] in columns))

        def batches() -> Iterator[list[dict[str, Any]]]:
            return (batch.to_pylist() for batch in file.iter_batches(64, columns=columns, use_threads=False))

        # Rows may share one string, so nothing in the file says how large they are.
        sizes = map(_size_of, batches())
        for batch_size in bounded(sizes, 0.05, MAX_UNPACKED_BYTES, extra_seconds=4):
            if (size := size + batch_size) > MAX_UNPACKED_BYTES:
                raise over_limit(uri, format_size(MAX_UNPACKED_BYTES))
        rows = (row for batch in batches() for row in batch)
        yield from ((f"row {number}", _without_padding(row)) for number, row in enumerate(rows, 1))
    except OverLimit as error:
        raise InputError(f"Unpacking {uri} {error}. Give a part of it.") from None
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{uri} is not a sound Parquet file ({error}). Copy it again.") from None


def _header_row(top: Iterable[list[str]], text_column: str | None) -> int | None:
    """A title may stand above it, and may be one of our names. So the widest counts."""
    widths = {
        n: sum(not is_empty(c) for c in cells) for n, cells in enumerate(top) if is_header(cells, text_column)
    }
    return max(widths, key=widths.__getitem__, default=None)


def _under_header(rows: Iterator[tuple[str, list[str]]], above: int, uri: str, unused: set[str]) -> Rows:
    *titles, (_, header) = islice(rows, above + 1)
    if any(not is_empty(cell) for _, cells in titles for cell in cells):
        unused.add("the lines above the header")
    names = [field_name(cell) or f"column {number}" for number, cell in enumerate(header, 1)]
    if twice := next((name for name in names if is_read(name, None) and names.count(name) > 1), None):
        raise InputError(f"{uri} has two columns called {twice}. Rename one.")
    for place, cells in rows:
        if not all(map(is_empty, cells[len(names) :])):
            raise InputError(
                f"{uri}, {place}, has more cells than the header. Name every column, and put text that holds "
                "the separator in double quotes."
            )
        if not all(map(is_empty, cells)) and cells != header:  # Joined files repeat their header.
            yield place, dict.fromkeys(names, "") | dict(zip(names, cells, strict=False))


def _csv_cells(text: str, separator: str, is_spaced: bool, uri: str) -> Iterator[tuple[str, list[str]]]:
    csv.field_size_limit(MAX_TEXT_BYTES)
    lines = (found[0] for found in re.finditer(r".*\n|.+", text))
    reader, first = csv.reader(lines, delimiter=separator, skipinitialspace=is_spaced, strict=True), 1
    try:
        for cells in reader:
            yield f"line {first}", cells
            first = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{uri}, line {first}, has a stray or unclosed double quote ({error}). "
            "Put that cell in quotes, and double the quotes within it."
        ) from None


def csv_rows(data: bytes, uri: str, text_column: str | None, unused: set[str]) -> Rows | None:
    """The header decides the separator. None for a file that has no header, and so is no table."""
    text = decode_text(data, uri)
    _check_values(uri, sum(map(text.count, _SEPARATORS + "\n")))
    lines = text[: 2**16].split("\n")[:_LINES_ABOVE_A_HEADER]
    tops = {
        each: [next(csv.reader([line], delimiter=each, skipinitialspace=True)) for line in lines]
        for each in _SEPARATORS
    }
    found = {each: row for each, top in tops.items() if (row := _header_row(top, text_column)) is not None}
    if found:
        separator = max(found, key=lambda each: len(tops[each][found[each]]))
        is_spaced = f"{separator} " in lines[found[separator]]
        return _under_header(_csv_cells(text, separator, is_spaced, uri), found[separator], uri, unused)
    rows = [[cell.strip() for cell in cells if cell.strip()] for top in tops.values() for cells in top[:5]]
    names = max((cells for cells in rows if all(map(_COLUMN_NAME.fullmatch, cells))), key=len, default=[])
    if names:
        raise InputError(f"{uri}: {no_text_in(names, text_column)}. If it is no table, call it .txt.")
    return None


def _sheet_cells(sheet: Any) -> Iterator[tuple[str, list[str]]]:
    sheet.reset_dimensions()  # They are only declared, and every row would be padded to them.
    for number, cells in enumerate(sheet.iter_rows(values_only=True), 1):
        yield f"sheet {sheet.title}, row {number}", ["" if cell is None else str(cell) for cell in cells]


def excel_rows(data: bytes, uri: str, text_column: str | None, unused: set[str]) -> Rows:
    import openpyxl

    def sheets() -> Iterator[tuple[str, list[tuple[str, list[str]]]]]:
        for sheet in openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True).worksheets:
            yield sheet.title, [row for row in _sheet_cells(sheet) if any(row[1])]

    try:
        size = sum(member.file_size for member in ZipFile(io.BytesIO(data)).infolist())
        if size > MAX_WORKBOOK_BYTES:
            raise OverLimit(f"gives more than the limit of {format_size(MAX_WORKBOOK_BYTES)}")
        tables = dict(bounded(sheets(), extra_seconds=1 + size / 2**20))
    except OverLimit as error:
        raise InputError(f"Unpacking {uri} {error}. Save it as CSV in UTF-8.") from None
    except Exception as error:  # openpyxl lets the errors of its parsers through.
        raise InputError(f"{uri} is not a sound Excel file ({error}). Save it again, or as CSV.") from None
    tops = {title: [cells for _, cells in rows[:_LINES_ABOVE_A_HEADER]] for title, rows in tables.items()}
    found = {title: row for title, top in tops.items() if (row := _header_row(top, text_column)) is not None}
    if not found:
        first = next((top[0] for top in tops.values() if top), [])
        raise InputError(f"{uri}: {no_text_in(first, text_column)}.")
    unused.update(f"the sheet {title}" for title, rows in tables.items() if rows and title not in found)
    for title, above in found.items():
        yield from _under_header(iter(tables[title]), above, uri, unused)


READERS: dict[str, Reader] = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], json_rows),
    **dict.fromkeys([".csv", ".tsv"], csv_rows),
    ".parquet": parquet_rows,
    ".xlsx": excel_rows,
}
