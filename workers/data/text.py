"""The one place where users' bytes become text."""

import io
import json
from typing import Any

from cluster.errors import InputError, StoreError, Unavailable
from cluster.sizes import format_size
from workers.sources.files import find_file, read_whole

MAX_TEXT_BYTES = 256 * 2**20


def read_file(uri: str, what: str, limit: int) -> bytes:
    """Read a file that the user named: local, `s3://` or `hf://`."""
    if not uri or uri.endswith(("/", "/.", "..")) or uri == ".":
        raise InputError(f"The {what} {uri} does not exist, or is not a file. Check the path.")
    try:
        file = find_file(uri)
        if file.size > limit:
            raise InputError(
                f"The {what} {uri} is {format_size(file.size)}, over the limit of {format_size(limit)}."
            )
        return read_whole(file)
    except (StoreError, Unavailable) as error:
        raise InputError(f"Cannot read the {what}. {error}") from None


def decode_text(data: bytes, where: str) -> str:
    """Accept UTF-8, UTF-16 and UTF-32, with any line ending."""
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{where}, line {line}, is not valid Unicode text. Save it as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{where} holds zero bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text


def parse_json_object(data: bytes, where: str) -> dict[str, Any]:
    try:
        value = json.loads(decode_text(data, where))
    except ValueError as error:
        raise InputError(f"{where} is not valid JSON ({error}). Restore it from the original.") from None
    except RecursionError:
        raise InputError(f"{where} is nested too deeply to be a real file of its kind.") from None
    if not isinstance(value, dict):
        raise InputError(f"{where} must hold a JSON object. Restore it from the original.")
    return value
