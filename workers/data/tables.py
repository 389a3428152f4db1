"""The rows of JSON, Parquet, CSV and Excel files, each with its place for messages.

A reader adds to `unused` whatever of a file it passes over.
"""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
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
_ABOVE = "the lines above the header"
_SEPARATORS = "\0,;\t|"  # No text holds the first, so under a header of one column it parts nothing.
_COLUMN_NAME = re.compile(r"[^\W\d][\w.-]{0,30}( \w{1,20})?")
# Google Sheets quotes nothing in TSV. Where cells are quoted, none goes on after its closing quote.
_UNQUOTED_CELL = re.compile(r'(^|\t)"[^"\t\n]+"[^"\t\n]', re.MULTILINE)
_NOT_SPACE = re.compile(r"\S")


def over_limit(uri: str, limit: str) -> InputError:
    return InputError(f"{uri} unpacks to more than the limit of {limit}. Give a part of it.")


def _check_values(uri: str, count: int) -> None:
    """A value takes far more memory than the two or three bytes that spell it."""
    if count > MAX_VALUES:
        raise over_limit(uri, f"{MAX_VALUES:,} values and lines")


def _in_document(document: Any, line: int) -> Rows:
    # Rows too may have a `role` or a `speaker`.
    is_chat = is_conversation(document) and {"content", "value"} & set(map(field_name, document[0]))
    if isinstance(document, list) and not is_chat:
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
        if isinstance(document, dict) and isinstance(document.get("data"), list):
            is_only = _NOT_SPACE.search(text, 0, start) is None and _NOT_SPACE.search(text, end) is None
            if is_only or not is_header(document, text_column):
                unused.update(field_name(key) for key in document if key != "data")
                document = document["data"]
        yield from _in_document(document, line)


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
        for number, row in enumerate(rows, 1):
            yield f"row {number}", dict.fromkeys(row) | _without_padding(row)
    except OverLimit as error:
        raise InputError(f"Unpacking {uri} {error}. Give a part of it.") from None
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{uri} is not a sound Parquet file ({error}). Copy it again.") from None


def _filled(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip()]


def _are_names(cells: list[str]) -> bool:
    return all(map(_COLUMN_NAME.fullmatch, _filled(cells)))


def _find_header(tops: dict[str, list[list[str]]], text_column: str | None) -> tuple[int, str] | None:
    """The header's line and separator, given the first lines' cells under each separator.

    The first counts, unless it is one word that stands as a title above a wider table.
    """
    found = sorted(
        (line, -len(_filled(cells)), separator)
        for separator, top in tops.items()
        for line, cells in enumerate(top)
        if is_header(cells, text_column)
    )
    if found and found[0][1] == -1:
        for line, width, separator in found[1:]:
            header, *below = (cells for cells in tops[separator][line:] if _filled(cells))
            if width < -1 and _are_names(header) and any(len(cells) > 1 for cells in below):
                return line, separator
    return (found[0][0], found[0][2]) if found else None


def _cell_value(cell: str) -> Any:
    """A cell may hold a chat as JSON."""
    with suppress(ValueError):
        if cell.startswith("[") and is_conversation(turns := json.loads(cell)):
            return turns
    return cell


def _under_header(rows: Iterator[tuple[str, list[str]]], uri: str) -> Rows:
    _, header = next(rows)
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
            yield place, dict.fromkeys(names, "") | dict(zip(names, map(_cell_value, cells), strict=False))


def _csv_cells(text: str, above: int, uri: str, **dialect: Any) -> Iterator[tuple[str, list[str]]]:
    csv.field_size_limit(MAX_TEXT_BYTES)
    lines = islice((found[0] for found in re.finditer(r".*\n|.+", text)), above, None)
    reader, first = csv.reader(lines, strict=True, **dialect), above + 1
    try:
        for cells in reader:
            yield f"line {first}", cells
            first = above + reader.line_num + 1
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
    if found := _find_header(tops, text_column):
        above, separator = found
        if any(map(_filled, tops[separator][:above])):
            unused.add(_ABOVE)
        dialect = {
            "delimiter": separator,
            "skipinitialspace": f"{separator} " in lines[above],
            "quoting": csv.QUOTE_NONE
            if separator == "\t" and _UNQUOTED_CELL.search(text)
            else csv.QUOTE_MINIMAL,
        }
        return _under_header(_csv_cells(text, above, uri, **dialect), uri)
    rows = [(line, _filled(cells)) for top in tops.values() for line, cells in enumerate(top[:5])]
    headers = (cells for line, cells in rows if _are_names(cells) and (line == 0 or len(cells) > 1))
    if names := max(headers, key=len, default=[]):
        raise InputError(f"{uri}: {no_text_in(names, text_column)}. If it is no table, call it .txt.")
    return None


def _sheet_cells(sheet: Any, typed: Any) -> Iterator[tuple[str, list[str]]]:
    """`typed` has the formulas. pandas saves text that begins with `=` as one, with no value."""
    from openpyxl.utils.escape import unescape

    for each in (sheet, typed):
        each.reset_dimensions()  # They are only declared, and every row would be padded to them.
    for number, row in enumerate(zip(sheet.values, typed.values, strict=True), 1):
        cells = (formula if value is None else value for value, formula in zip(*row, strict=True))
        yield f"sheet {sheet.title}, row {number}", ["" if c is None else unescape(str(c)) for c in cells]


def excel_rows(data: bytes, uri: str, text_column: str | None, unused: set[str]) -> Rows:
    import openpyxl

    def sheets() -> Iterator[tuple[str, list[tuple[str, list[str]]]]]:
        books = (
            openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=values)
            for values in (True, False)
        )
        for sheet, typed in zip(*(book.worksheets for book in books), strict=True):
            yield sheet.title, [row for row in _sheet_cells(sheet, typed) if any(row[1])]

    try:
        size = sum(member.file_size for member in ZipFile(io.BytesIO(data)).infolist())
        if size > MAX_WORKBOOK_BYTES:
            raise OverLimit(f"gives more than the limit of {format_size(MAX_WORKBOOK_BYTES)}")
        tables = dict(bounded(sheets(), extra_seconds=1 + size / 2**19))
    except OverLimit as error:
        raise InputError(f"Unpacking {uri} {error}. Save it as CSV in UTF-8.") from None
    except Exception as error:  # openpyxl lets the errors of its parsers through.
        raise InputError(f"{uri} is not a sound Excel file ({error}). Save it again, or as CSV.") from None
    tops = {title: [cells for _, cells in rows[:_LINES_ABOVE_A_HEADER]] for title, rows in tables.items()}
    found = {title: at[0] for title, top in tops.items() if (at := _find_header({"": top}, text_column))}
    if not found:
        first = next((top[0] for top in tops.values() if top), [])
        raise InputError(f"{uri}: {no_text_in(first, text_column)}.")
    unused.update(f"the sheet {title}" for title, rows in tables.items() if rows and title not in found)
    for title, above in found.items():
        unused.update([_ABOVE] if above else [])
        yield from _under_header(iter(tables[title][above:]), uri)


READERS: dict[str, Reader] = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], json_rows),
    **dict.fromkeys([".csv", ".tsv"], csv_rows),
    ".parquet": parquet_rows,
    ".xlsx": excel_rows,
}
