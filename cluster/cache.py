"""The task cache: result records in the store, by output key."""

import time
from collections.abc import Iterable, Sequence

from cluster.blobs import Blob, Blobs
from cluster.documents import DamagedDocument, has_checksum, instances_in
from cluster.errors import MissingKey
from cluster.memory import release_task_memory
from cluster.outputs import Context, Done, Output, Result
from cluster.store import Store

RESULTS = "results"


def result_key(output_key: str) -> str:
    return f"{RESULTS}/{output_key}.json"


class Cache:
    """Remembers the records it has read, since a record does not change."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.blobs = Blobs(store, node_cache=False)
        self.results: dict[str, Result] = {}
        self._doubted: set[str] = set()
        self.damaged: set[str] = set()  # Records that were taken for absent.

    def doubt(self, key: str) -> None:
        """Have an output made once more, whatever its record says."""
        if key not in self._doubted:
            self._doubted.add(key)
            self.results.pop(key, None)

    def _read(self, key: str) -> Result | None:
        try:
            data = self.store.read(result_key(key))
            result = Result.from_bytes(data, self.store.locate(result_key(key)))
            if not has_checksum(data):  # The first release wrote it, and it cannot be checked.
                return None
            if result.key == key:
                return result
        except MissingKey:
            return None
        except DamagedDocument:
            pass
        self.damaged.add(key)
        return None

    def find(self, keys: Iterable[str]) -> dict[str, Result]:
        keys = list(keys)
        unread = [key for key in keys if key not in self.results and key not in self._doubted]
        for key, result in zip(unread, self.store.each(self._read, unread), strict=True):
            if result is not None:
                self.results[key] = result
        return {key: self.results[key] for key in keys if key in self.results}

    def absent(self, blobs: Iterable[Blob]) -> set[Blob]:
        distinct = list(set(blobs))
        present = self.store.each(self.blobs.has, distinct)
        return {blob for blob, is_there in zip(distinct, present, strict=True) if not is_there}

    def find_whole(self, keys: Iterable[str]) -> dict[str, Result]:
        """The results whose blobs are all still in the store."""
        found = self.find(keys)
        lost = self.absent(blob for result in found.values() for blob in result.blobs)
        return {key: result for key, result in found.items() if lost.isdisjoint(result.blobs)}


def make_outputs(batch: Sequence[Output], context: Context) -> dict[str, Result]:
    results = {}
    for output, value in type(batch[0]).build(batch, context):
        blobs = tuple(instances_in(value, Blob))
        results[output.key] = Result(key=output.key, value=value.model_dump(mode="json"), blobs=blobs)
        if output.cached:
            context.blobs.store.save(result_key(output.key), results[output.key], durable=False)
    if unmade := [output.key for output in batch if output.key not in results]:
        raise RuntimeError(f"{type(batch[0]).__name__}.build left out {unmade}")
    return results


def run_task(batch: Sequence[Output], context: Context, node: str) -> Done:
    """The body of every task, wherever it runs."""
    started = time.perf_counter()
    try:
        return Done(make_outputs(batch, context), time.perf_counter() - started, node, len(context.gpus))
    finally:
        release_task_memory()
