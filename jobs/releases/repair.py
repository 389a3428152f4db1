"""`releases verify --repair`: mends a stored release from the cache, or from releases with the same file."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress

from cluster.blobs import Blob, Blobs
from cluster.cache import RESULTS, Cache
from cluster.errors import DamagedBlob, MissingKey
from cluster.outputs import Context
from cluster.store import Store, open_store
from jobs.releases.latest import set_status
from jobs.releases.layout import release_folder
from jobs.releases.manifest import MANIFEST_NAME, File
from jobs.releases.mending import mend_pages, readable_releases, sound_manifest
from jobs.releases.verify import Progress, Verification, verify
from workers.tensors import StoredFile


def _copies(store: Store, name: str, file: File) -> Iterator[Iterator[bytes]]:
    """The contents of whatever claims to be the file, the cheapest to find first."""
    context = Context(Blobs(store, node_cache=False), {})
    if context.blobs.has(blob := Blob(sha256=file.sha256, size=file.size)):
        yield context.blobs.stream(blob)
    for release in readable_releases(store, name):
        paths = (each.path for each in release.manifest.all_files if each.sha256 == file.sha256)
        yield from (store.stream(f"{release.folder}/{path}", file.size) for path in paths)
    for entry in store.entries(f"{RESULTS}/export"):
        for result in (
            Cache(store).find([entry.key.removeprefix(f"{RESULTS}/").removesuffix(".json")]).values()
        ):
            if result.value.get("sha256") == file.sha256:
                yield result.read(StoredFile).chunks(context)


def _checked(chunks: Iterator[bytes], file: File) -> Iterator[bytes]:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
        yield chunk
    if digest.hexdigest() != file.sha256:
        raise DamagedBlob(file.sha256)


def _replace(store: Store, name: str, key: str, file: File) -> bool:
    for copy in _copies(store, name, file):
        with suppress(DamagedBlob, MissingKey):
            store.write(key, _checked(copy, file), size=file.size)
            return True
    return False


def repair(store: Store, name: str, release: str, progress: Progress) -> Verification:
    """What cannot be mended is left as it is, and noted for the next job."""
    folder = release_folder(name, release)
    found = verify(opened := open_store(store.locate(folder)), progress)
    if not found.problems:
        set_status(store, folder, damaged=[])
        return found
    if (manifest := sound_manifest(store, folder, was_published=True)) is None:
        left = found.problems | {MANIFEST_NAME: found.problems.get(MANIFEST_NAME, "changed")}
    else:
        mend_pages(store, folder, manifest)
        # A damaged manifest may have hidden more.
        problems = (verify(opened, progress) if MANIFEST_NAME in found.problems else found).problems
        broken = (file for file in manifest.all_files if file.path in problems)
        left = {
            f.path: problems[f.path] for f in broken if not _replace(store, name, f"{folder}/{f.path}", f)
        }
        found = found.model_copy(update={"problems": found.problems | problems})
    set_status(store, folder, damaged=list(left))
    advice = (
        f"The store has no sound copy of {', '.join(left)}. "
        "Submit the release's recipe again, which now mends it. PROVENANCE.md has the recipe."
    )
    warnings = [*found.warnings, advice] if left else found.warnings
    repaired = [path for path in found.problems if path not in left]
    return found.model_copy(update={"problems": left, "repaired": repaired, "warnings": warnings})
