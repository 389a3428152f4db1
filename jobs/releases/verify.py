"""Checks a release's folder, stored or pulled, against its manifest and SHA256SUMS."""

import hashlib
from collections.abc import Callable, Container, Iterable
from typing import Literal

from cluster.documents import DamagedDocument, Value, sha256_hex
from cluster.errors import InputError
from cluster.store import Entry, Store
from jobs.releases.layout import PAGES, SUMS, check_layout, parse_sums
from jobs.releases.manifest import MANIFEST_NAME, Manifest

Problem = Literal["changed", "missing"]
Progress = Callable[[int, int], None]  # Bytes done, and bytes in all.


class Verification(Value):
    release: str
    checked: int
    problems: dict[str, Problem]
    warnings: list[str]
    repaired: list[str] = []


def stored_digest(store: Store, entry: Entry, advance: Callable[[int], None] = lambda size: None) -> str:
    digest = hashlib.sha256()
    for chunk in store.stream(entry.key, entry.size):
        digest.update(chunk)
        advance(len(chunk))
    return digest.hexdigest()


def holds_release(folder: Store) -> bool:
    return any(folder.stat(name) for name in (MANIFEST_NAME, SUMS))


def about_unlisted(folder: Store, listed: Iterable[str]) -> list[str]:
    others = sorted({entry.key for entry in folder.entries()} - {*listed, SUMS, MANIFEST_NAME})
    more = f" and {len(others) - 5} more" if len(others) > 5 else ""
    return [f"The folder also holds {', '.join(others[:5])}{more}, not of this release."] if others else []


def _read_sums(folder: Store, problems: dict[str, Problem]) -> dict[str, str]:
    if folder.stat(SUMS) is None:
        if any(folder.stat(page) for page in PAGES):  # A release has all of its cards or none.
            problems[SUMS] = "missing"
        return {}
    try:
        sums = parse_sums(folder.read(SUMS), SUMS)
    except DamagedDocument:
        sums = {}
    if not sums.keys() >= {*PAGES, MANIFEST_NAME}:
        problems[SUMS] = "changed"
    return sums


def _read_manifest(folder: Store, digest: str | None, problems: dict[str, Problem]) -> dict[str, str]:
    """The digests that it gives, if it is sound."""
    if folder.stat(MANIFEST_NAME) is None:
        problems[MANIFEST_NAME] = "missing"
        return {}
    data = folder.read(MANIFEST_NAME)
    try:
        if digest in (None, sha256_hex(data)):
            manifest = Manifest.from_bytes(data, folder.locate(MANIFEST_NAME))
            check_layout(manifest)
            return {file.path: file.sha256 for file in manifest.all_files}
    except DamagedDocument:
        pass
    problems[MANIFEST_NAME] = "changed"
    return {}


def verify(
    folder: Store, progress: Progress = lambda done, total: None, only: Container[str] | None = None
) -> Verification:
    """`folder` is the release's own folder, opened as a store. `only` limits which files are read."""
    if not holds_release(folder):
        raise InputError(f"{folder.uri} is not a release: it has neither {MANIFEST_NAME} nor {SUMS}.")
    problems: dict[str, Problem] = {}
    sums = _read_sums(folder, problems)
    declared = _read_manifest(folder, sums.get(MANIFEST_NAME), problems)
    if sums and not declared.items() <= sums.items():
        problems[SUMS] = "changed"
    expected = {path: digest for path, digest in (sums | declared).items() if only is None or path in only}
    entries: dict[str, Entry | None] = dict(zip(expected, folder.each(folder.stat, expected), strict=True))
    done, total = 0, sum(entry.size for entry in entries.values() if entry)

    def advance(size: int) -> None:
        nonlocal done
        progress(done := done + size, total)

    for path, entry in entries.items():
        if entry is None or stored_digest(folder, entry, advance) != expected[path]:
            problems[path] = "changed" if entry else "missing"
    warnings = about_unlisted(folder, [*expected, *PAGES]) if declared else []
    if not sums and SUMS not in problems:
        warnings.append(f"The release has no {SUMS}, so the manifest itself was not checked.")
    problems = dict(sorted(problems.items()))
    return Verification(release=folder.uri, checked=len(expected), problems=problems, warnings=warnings)
