"""SHA256SUMS, in the form that `sha256sum -c` reads."""

import re
from collections.abc import Mapping

from cluster.documents import DamagedDocument
from cluster.errors import InputError
from jobs.releases.layout import check_path

_LINE = re.compile(r"([0-9a-f]{64})  (.+)")


def format_sums(digests: Mapping[str, str]) -> bytes:
    return "".join(f"{digests[path]}  {check_path(path)}\n" for path in sorted(digests)).encode()


def parse_sums(data: bytes, where: str) -> dict[str, str]:
    """Digests by path. Takes only what `format_sums` writes."""
    digests = {path: digest for digest, path in _LINE.findall(data.decode(errors="replace"))}
    try:
        if format_sums(digests) == data:
            return digests
    except InputError as error:
        raise DamagedDocument(f"{where} is damaged: {error}") from None
    raise DamagedDocument(f"{where} is damaged: it is not a sorted list of digests and paths.")
