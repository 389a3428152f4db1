"""Reads an exported file back from its own header: every tensor accounted for, finite and of a sane size."""

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from cluster.documents import Value
from cluster.errors import InputError
from cluster.outputs import Context, Output, Ref
from workers.containers.gguf_header import read_gguf_header
from workers.containers.packed import unpack
from workers.containers.safetensors_header import read_safetensors_header
from workers.stages.export import ExportedFile
from workers.tensors import FLOAT_TYPES, TensorInfo
from workers.weights import gguf_scale, packed_parts

_MAX_PROBLEMS = 20
_MAX_GROWTH = 8  # Error feedback may push a weight past its tensor's largest, but never this far.
_FINEST_STEP = 1e-4  # What a tensor of zeros may decode to.


class Problems(Value):
    problems: list[str]


def _stray_scales(found: dict[str, TensorInfo]) -> Iterator[str]:
    """llama.cpp refuses a file with a scale that its loader does not declare."""
    for name in found:
        stem, _, suffix = name.rpartition(".")
        weight = found.get(f"{stem}.weight")
        if suffix in ("scale", "input_scale") and weight and (weight[1] != "NVFP4" or stem == "token_embd"):
            yield f"{name} is a scale for a tensor that takes none"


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
        yield from _stray_scales(found) if self.is_gguf else ()

    def _decoded(self, exported: ExportedFile, name: str, context: Context) -> Iterator[np.ndarray]:
        if parts := packed_parts(exported.tensors, name):
            return iter([unpack(parts, context)])
        return exported.tensors[name].read_pieces(context)

    def _wrong_values(self, exported: ExportedFile, context: Context) -> Iterator[str]:
        floats = [name for name, tensor in exported.tensors.items() if tensor.type in FLOAT_TYPES]
        written = {name.removesuffix("_packed") for name in exported.tensors}
        for name in dict.fromkeys([*(name for name in exported.peaks if name in written), *floats]):
            extremes = [(rows.max(), -rows.min()) for rows in self._decoded(exported, name, context)]
            peak, source_peak = float(np.max(extremes, initial=0)), exported.peaks.get(name)
            peak *= abs(gguf_scale(exported.tensors, name, context)) if source_peak and self.is_gguf else 1
            if not np.isfinite(peak):
                yield f"{name} is not finite"
            elif source_peak is not None and peak > _MAX_GROWTH * source_peak + _FINEST_STEP:
                yield f"{name} reaches {peak:.3g}, where the source reaches {source_peak:.3g}"
