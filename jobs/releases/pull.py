"""Pulls a release, or one variant of it, into a folder that can be uploaded as it is."""

import os
from functools import partial
from pathlib import Path

from cluster.documents import DamagedDocument, Value, sha256_hex
from cluster.errors import InputError
from cluster.store import FolderStore, Store
from cluster.store.folder import explain_disk_errors
from jobs.releases.cards import listed_digests, render_cards
from jobs.releases.catalog import Release
from jobs.releases.download import damaged, fetch, is_whole, local_path, put, sole_writer
from jobs.releases.layout import GENERATED, PAGES, SUMS, check_layout, parse_sums
from jobs.releases.manifest import MANIFEST_NAME, File, Manifest, VariantRecord
from jobs.releases.verify import Progress, about_unlisted


class Pulled(Value):
    name: str
    id: str
    folder: str
    files: list[str]
    downloaded: int  # Bytes of model files that this run read from the store.
    warnings: list[str]


def _find_variant(release: Release, name: str) -> VariantRecord:
    for variant in release.manifest.variants:
        if variant.name.lower() == name.lower():
            return variant
    names = ", ".join(variant.name for variant in release.manifest.variants)
    raise InputError(f"{release.label} has no variant {name!r}. It has {names}.")


def _only(manifest: Manifest, variant: VariantRecord) -> tuple[Manifest, dict[str, str]]:
    """The manifest of one variant with its files at the top, and each moved file's path in the release."""
    taken = {name.casefold() for name in GENERATED} | {file.path.casefold() for file in manifest.files}
    origins = {}

    def lifted(file: File) -> File:
        path = file.path.removeprefix(f"{variant.name}/")
        if path.split("/")[0].casefold() in taken:  # Such as an attached README.md.
            return file
        origins[path] = file.path
        return file.model_copy(update={"path": path})

    at_top = {(f"{variant.name}/{file.path}", file.sha256) for file in manifest.files}
    side_files = [lifted(file) for file in variant.side_files if (file.path, file.sha256) not in at_top]
    variant = variant.model_copy(update={"files": list(map(lifted, variant.files)), "side_files": side_files})
    note = f"This folder holds one variant of the release, {variant.name}. The recipe rebuilds all of them."
    warnings = [*manifest.warnings, note] if len(manifest.variants) > 1 else manifest.warnings
    needless = [
        file for each in manifest.variants for file in each.shared_files if file not in variant.shared_files
    ]
    files = [file for file in manifest.files if file not in needless]
    return manifest.model_copy(update={"variants": [variant], "files": files, "warnings": warnings}), origins


def _stored_cards(store: Store, release: Release, manifest_bytes: bytes) -> dict[str, bytes]:
    """Checked against SHA256SUMS, as the manifest is. Empty for a release that has none."""
    folder = release.folder
    if store.stat(key := f"{folder}/{SUMS}") is None:
        if any(store.stat(f"{folder}/{page}") for page in PAGES):
            raise damaged(store, key)
        return {}
    cards = {SUMS: store.read(key)}
    try:
        sums = parse_sums(cards[SUMS], key)
    except DamagedDocument:
        raise damaged(store, key) from None
    declared = listed_digests(release.manifest, manifest_bytes, {})
    if not (declared.items() <= sums.items() and sums.keys() >= set(PAGES)):
        raise damaged(store, key)
    for name in [name for name in GENERATED if name in sums and name != MANIFEST_NAME]:
        cards[name] = store.read(f"{folder}/{name}") if store.stat(f"{folder}/{name}") else b""
        if sha256_hex(cards[name]) != sums[name]:
            raise damaged(store, f"{folder}/{name}")
    return cards


def _missing(root: Path, files: list[File], force: bool) -> list[File]:
    missing = [file for file in files if not is_whole(local_path(root, file.path), file)]
    if not force and (others := [file.path for file in missing if (root / file.path).exists()]):
        raise InputError(
            f"{root} already holds other contents in {', '.join(others[:5])}"
            f"{' and more' if others[5:] else ''}. Pull into another folder, or add --force to replace them."
        )
    return missing


def _destination(store: Store, folder: str | os.PathLike[str]) -> Path:
    if "://" in os.fspath(folder):
        raise InputError(f"pull writes to a local folder, which {os.fspath(folder)} is not.")
    root = Path(os.path.expanduser(folder)).resolve()
    if root.exists() and not root.is_dir():
        raise InputError(f"{root} is a file. Give a folder to pull into.")
    if store.is_local and root.is_relative_to(Path(store.uri).resolve()):
        raise InputError(f"{root} is inside the store. Pull into a folder outside it.")
    return root


def pull(
    store: Store,
    release: Release,
    folder: str | os.PathLike[str],
    *,
    variant: str | None = None,
    force: bool = False,
    progress: Progress = lambda done, total: None,
) -> Pulled:
    """The manifest is written last, so a folder that has this release's is whole."""
    manifest, root = release.manifest, _destination(store, folder)
    check_layout(manifest)
    manifest_bytes = store.read(f"{release.folder}/{MANIFEST_NAME}")
    cards, origins = _stored_cards(store, release, manifest_bytes), dict[str, str]()
    if variant is not None:
        manifest, origins = _only(manifest, _find_variant(release, variant))
        manifest_bytes, cards = manifest.to_bytes(), {}
    contents = (cards or render_cards(manifest, manifest_bytes)) | {MANIFEST_NAME: manifest_bytes}
    files = [*manifest.all_files]
    files += [File(path=path, size=len(data), sha256=sha256_hex(data)) for path, data in contents.items()]
    with explain_disk_errors(root):
        missing = _missing(root, files, force)
        keys = {file.path: f"{release.folder}/{origins.get(file.path, file.path)}" for file in missing}
        for file in (file for file in missing if file.path not in contents):
            if (entry := store.stat(keys[file.path])) is None or entry.size != file.size:
                raise damaged(store, keys[file.path])
        done, downloaded, total = 0, 0, sum(file.size for file in missing)
        with sole_writer(root):
            for file in missing:
                if file.path in contents:
                    put(root, file, contents[file.path])
                else:
                    reached = partial(lambda before, length: progress(before + length, total), done)
                    downloaded += fetch(store, keys[file.path], root, file, reached)
                done += file.size
    paths = [file.path for file in files]
    warnings = about_unlisted(FolderStore(root), paths)
    return Pulled(
        name=release.name,
        id=release.id,
        folder=str(root),
        files=paths,
        downloaded=downloaded,
        warnings=warnings,
    )
