"""Reads an exported file back from its own header: every tensor accounted for, finite and of a sane size."""

from collections.abc import Iterator

import numpy as np
from pydantic import SerializeAsAny

from cluster.documents import Value
from cluster.errors import InputError
from cluster.outputs import Context, Output, Ref
from workers.containers.base import Container
from workers.stages.export import ExportedFile
from workers.tensors import FLOAT_TYPES, TensorInfo, row_sizes

_MAX_PROBLEMS = 20
_MAX_RATIO = 2.5  # Between a row's size and its source's. Rounding to two bits changes it by a tenth.
# Rows far smaller than their tensor's others, or than any scale, may be rounded to nothing.
_NEGLIGIBLE_SHARE, _NEGLIGIBLE_SIZE = 0.05, 1e-3


class Problems(Value):
    problems: list[str]


def _wrong_rows(name: str, sizes: np.ndarray, source: np.ndarray) -> Iterator[str]:
    negligible = _NEGLIGIBLE_SHARE * source.mean() + _NEGLIGIBLE_SIZE
    is_wrong = np.maximum(sizes, source) > _MAX_RATIO * np.minimum(sizes, source) + negligible
    if not np.isfinite(sizes).all():
        yield f"{name} is not finite"
    elif is_wrong.any():
        row = is_wrong.argmax()
        yield f"{name} has a row ({row}) of size {sizes[row]:.3g}, where the source's is {source[row]:.3g}"


class CheckStructure(Output):
    stage = "verify"

    file: Ref  # An ExportedFile.
    container: SerializeAsAny[Container]
    expected: tuple[TensorInfo, ...]

    def make(self, context: Context) -> Problems:
        exported = context.load(self.file, ExportedFile)
        with np.errstate(all="ignore"):
            problems = [*self._wrong_values(exported, context), *self._unaccounted(exported, context)]
        return Problems(problems=problems[:_MAX_PROBLEMS])

    def _unaccounted(self, exported: ExportedFile, context: Context) -> Iterator[str]:
        header = context.blobs.get(exported.header)
        try:
            entries = self.container.read_header(lambda at, n: header[at : at + n], exported.size, "The file")
        except InputError:
            yield "its header cannot be read"
            return
        found = {entry.name: (entry.name, entry.type, entry.shape) for entry in entries}
        expected = {tensor[0]: tensor for tensor in self.expected}
        yield from (f"{name} is missing" for name in expected if name not in found)
        yield from (f"{name} is not in the plan" for name in found if name not in expected)
        changed = (name for name in found if found[name] != expected.get(name, found[name]))
        yield from (f"{name} has another type or shape" for name in changed)
        yield from self.container.problems(
            exported.tensors.keys() - exported.row_sizes.keys(), exported.tensors, context
        )

    def _wrong_values(self, exported: ExportedFile, context: Context) -> Iterator[str]:
        # A source may have a tensor of its own that is named like a scale, and is none of ours.
        copied = {key for key, blob in exported.row_sizes.items() if not blob}
        ours = {name: tensor for name, tensor in exported.tensors.items() if name not in copied}
        for key, blob in exported.row_sizes.items():
            if blob:
                sizes = np.concatenate(
                    [row_sizes(rows) for rows in self.container.decode(ours, key, context)]
                )
                yield from _wrong_rows(key, sizes, np.frombuffer(context.blobs.get(blob), np.float32))
        for name, tensor in exported.tensors.items():
            pieces = tensor.read_pieces(context) if tensor.type in FLOAT_TYPES else ()
            if not all(np.isfinite(rows).all() for rows in pieces):
                yield f"{name} is not finite"
