"""Reads an exported file back from its own header: every tensor accounted for, finite and of a sane size."""

from collections.abc import Container, Iterator, Sequence
from typing import Self

import numpy as np

from cluster.documents import Value
from cluster.errors import InputError
from cluster.outputs import Context, Output, Ref
from workers.containers.gguf.header import read_gguf_header
from workers.containers.safetensors.header import read_safetensors_header
from workers.containers.safetensors.packed import unpack
from workers.stages.export import ExportedFile
from workers.tensors import FLOAT_TYPES, TensorInfo, row_sizes
from workers.weights import gguf_scale, packed_parts

_MAX_PROBLEMS = 20
_MAX_RATIO = 2.5  # Between a row's size and its source's. Rounding to two bits changes it by a tenth.
# Rows far smaller than their tensor's others, or than any scale, may be rounded to nothing.
_NEGLIGIBLE_SHARE, _NEGLIGIBLE_SIZE = 0.05, 1e-3


class Problems(Value):
    problems: list[str]


def _stray_scales(found: dict[str, TensorInfo], from_source: Container[str]) -> Iterator[str]:
    """llama.cpp refuses a file with a scale that its loader does not declare."""
    for name in (name for name in found if name not in from_source):
        stem, _, suffix = name.rpartition(".")
        weight = found.get(f"{stem}.weight")
        if suffix in ("scale", "input_scale") and weight and (weight[1] != "NVFP4" or stem == "token_embd"):
            yield f"{name} is a scale for a tensor that takes none"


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
    is_gguf: bool
    expected: tuple[TensorInfo, ...]

    @classmethod
    def build(cls, batch: Sequence[Self], context: Context) -> Iterator[tuple[Self, Problems]]:
        for output in batch:
            exported = context.load(output.file, ExportedFile)
            # Values come first: reading them finds damage to the store, which is then repaired.
            with np.errstate(all="ignore"):
                problems = [*output._wrong_values(exported, context), *output._unaccounted(exported, context)]
            yield output, Problems(problems=problems[:_MAX_PROBLEMS])

    def _unaccounted(self, exported: ExportedFile, context: Context) -> Iterator[str]:
        def read(start: int, length: int) -> bytes:
            return context.blobs.store.read(exported.file.key, start, length)

        try:
            if self.is_gguf:
                entries = read_gguf_header(read, exported.size, "The file").tensors
            else:
                entries = read_safetensors_header(read, exported.size, "The file")
        except InputError:
            for _ in context.blobs.stream(exported.file):  # Raises if it is the store's fault.
                pass
            yield "its header cannot be read"
            return
        found = {entry.name: (entry.name, entry.type, entry.shape) for entry in entries}
        expected = {tensor[0]: tensor for tensor in self.expected}
        yield from (f"{name} is missing" for name in expected if name not in found)
        yield from (f"{name} is not in the plan" for name in found if name not in expected)
        yield from (
            f"{name} has another type or shape"
            for name in found
            if found[name] != expected.get(name, found[name])
        )
        yield from _stray_scales(found, exported.row_sizes) if self.is_gguf else ()

    def _decoded(self, exported: ExportedFile, name: str, context: Context) -> Iterator[np.ndarray]:
        if parts := packed_parts(exported.tensors, name):
            return iter([unpack(parts, context)])
        return exported.tensors[name].read_pieces(context)

    def _wrong_values(self, exported: ExportedFile, context: Context) -> Iterator[str]:
        added = {name: tensor for name, tensor in exported.tensors.items() if name not in exported.row_sizes}
        for name, tensor in exported.tensors.items():
            name = name.removesuffix("_packed")
            if blob := exported.row_sizes.get(name):
                sizes = np.concatenate([row_sizes(rows) for rows in self._decoded(exported, name, context)])
                sizes *= abs(gguf_scale(added, name, context)) if self.is_gguf else 1
                yield from _wrong_rows(name, sizes, np.frombuffer(context.blobs.get(blob), np.float32))
            elif tensor.type in FLOAT_TYPES and not all(
                np.isfinite(rows).all() for rows in tensor.read_pieces(context)
            ):
                yield f"{name} is not finite"
