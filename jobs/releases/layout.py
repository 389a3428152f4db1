"""Where a release and its records lie in the store, which paths it may hold, and the list of them."""

import re
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath

from cluster.cache import result_key
from cluster.documents import DamagedDocument, sha256_hex
from cluster.errors import InputError
from cluster.store.base import check_key
from jobs.releases.manifest import MANIFEST_NAME, Manifest

RELEASES, RELEASE_ID = "releases", "[0-9a-f]{16}"
README, BENCHMARKS, PROVENANCE, LICENSES = "README.md", "BENCHMARKS.md", "PROVENANCE.md", "LICENSES.md"
PAGES = (README, BENCHMARKS, PROVENANCE, LICENSES)
PLOT, SUMS = "kl-against-size.png", "SHA256SUMS"
GENERATED = (*PAGES, PLOT, SUMS, MANIFEST_NAME)
_MAX_NAME_BYTES = 255


def release_folder(name: str, release_id: str) -> str:
    return f"{RELEASES}/{name}/{release_id}"


def manifest_key(name: str, release_id: str) -> str:
    return f"{release_folder(name, release_id)}/{MANIFEST_NAME}"


def latest_key(name: str) -> str:
    return f"{RELEASES}/{name}/latest.json"


def status_key(folder: str) -> str:
    return f"{folder}.status.json"


def deletion_key(folder: str) -> str:
    """`gc` holds this marker while it removes a release."""
    return f"{folder}.deleting.json"


def draft_key(folder: str) -> str:
    """In the cache, so that `gc` clears it away: jobs may delete nothing under releases/."""
    return result_key(f"release-draft/{sha256_hex(folder.encode())}")


def check_path(path: str) -> str:
    """Refuse what could leave its folder, hide in it, or be misread by sha256sum or as a flag."""
    for part in check_key(path).split("/"):
        if part[0] in ".-* " or part[-1] == " " or ":" in part or len(part.encode()) > _MAX_NAME_BYTES:
            raise InputError(
                f"{path!r} is not a safe file name for a release. No part may begin with a dot, dash, star "
                f"or space, end in a space, hold a colon, or be over {_MAX_NAME_BYTES} bytes. Rename it."
            )
    return path


def check_paths(paths: Iterable[str]) -> None:
    """Letter case is ignored, as some file systems ignore it."""
    files: set[str] = set()
    folders: set[str] = set()
    for path in [*GENERATED, *paths]:
        folded = check_path(path).casefold()
        parents = {str(parent) for parent in PurePosixPath(folded).parents}
        if folded in files or folded in folders or parents & files:
            raise InputError(f"{path!r} clashes with another file of the release. Rename it.")
        files.add(folded)
        folders |= parents


def check_layout(manifest: Manifest) -> None:
    for part in (manifest.name, manifest.id):
        if "/" in check_path(part):
            raise InputError(f"{part!r} cannot name a release: it holds a slash.")
    check_paths(file.path for file in manifest.all_files)


def format_sums(digests: Mapping[str, str]) -> bytes:
    """SHA256SUMS, in the form that `sha256sum -c` reads."""
    return "".join(f"{digests[path]}  {check_path(path)}\n" for path in sorted(digests)).encode()


def parse_sums(data: bytes, where: str) -> dict[str, str]:
    """Digests by path. Takes only what `format_sums` writes."""
    lines = re.findall(r"([0-9a-f]{64})  (.+)", data.decode(errors="replace"))
    digests = {path: digest for digest, path in lines}
    try:
        if format_sums(digests) == data:
            return digests
    except InputError as error:
        raise DamagedDocument(f"{where} is damaged: {error}") from None
    raise DamagedDocument(f"{where} is damaged: it is not a sorted list of digests and paths.")
