"""Copies a finished file into a release's folder, checking its digest as it goes."""

from collections.abc import Iterator, Sequence
from typing import Self

from cluster.blobs import Blob
from cluster.documents import Value
from cluster.outputs import Context, Output
from cluster.parallel import read_ahead


class PlaceFile(Output):
    """A copy, not a link: damage to the cache must not reach a release."""

    stage = "publish"
    cached = False  # The file itself shows that it is done.

    file: Blob
    destination: str

    @classmethod
    def build(cls, batch: Sequence[Self], context: Context) -> Iterator[tuple[Self, Value]]:
        for output in batch:
            context.blobs.store.write(output.destination, read_ahead(context.blobs.stream(output.file)))
            yield output, Value()
