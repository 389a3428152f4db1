"""Encodes tensors. A task reads each tensor of its block once, and encodes it for every variant."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Self

import numpy as np

from cluster.blobs import Blob
from cluster.documents import Value
from cluster.outputs import Context, Output, Ref
from cluster.parallel import read_ahead
from quantfleet_kernels.formats import FORMATS, KERNEL_REVISION
from workers.architectures.transforms import Transform
from workers.stages.collect import load_imatrix
from workers.tensors import StoredTensor, piece_rows


class Importance(Value):
    imatrix: Ref | Blob
    entry: str


class EncodedTensor(Value):
    tensor: StoredTensor
    notes: tuple[str, ...]  # What the solver met that the plan could not know.


def gguf_rows(source: StoredTensor, transform: Transform | None, context: Context) -> Iterator[np.ndarray]:
    """A tensor in GGUF's form, a piece at a time."""
    if transform is None:
        yield from source.read_pieces(context)
        return
    whole = transform.to_gguf(source.read(context))
    yield from np.split(whole.reshape(-1, whole.shape[-1]), np.cumsum(piece_rows(whole.shape))[:-1])


class Encode(Output):
    stage = "quantize"

    source: StoredTensor
    transform: Transform | None
    shape: tuple[int, ...]
    format: str
    importance: Importance | None  # None asks for data-free quantization.
    tensor_scale: float
    kernel_revision: int = KERNEL_REVISION

    @classmethod
    def build(cls, batch: Sequence[Self], context: Context) -> Iterator[tuple[Self, EncodedTensor]]:
        from quantfleet_kernels.encode import encode

        imatrix = cache(partial(load_imatrix, context=context))
        by_tensor: dict[tuple[StoredTensor, Transform | None], list[Self]] = {}
        for output in batch:
            by_tensor.setdefault((output.source, output.transform), []).append(output)
        reads = read_ahead(rows for tensor in by_tensor for rows in gguf_rows(*tensor, context))
        with ThreadPoolExecutor(context.threads) as pool:
            for outputs in by_tensor.values():
                weights = [
                    imatrix(output.importance.imatrix).importance(output.importance.entry)
                    if output.importance
                    else None
                    for output in outputs
                ]
                pieces: list[list[Blob]] = [[] for _ in outputs]
                for _ in piece_rows(outputs[0].shape):
                    rows = next(reads)
                    shares = np.array_split(rows, min(context.threads, len(rows)))
                    for output, importance, stored in zip(outputs, weights, pieces, strict=True):
                        fmt, scale = FORMATS[output.format], output.tensor_scale
                        solve = partial(encode, fmt=fmt, importance=importance, tensor_scale=scale)
                        stored.append(
                            context.blobs.put(b"".join(part.data for part in pool.map(solve, shares)))
                        )
                for output, importance, stored in zip(outputs, weights, pieces, strict=True):
                    dead = 0 if importance is None else int((importance == 0).sum())
                    notes = (
                        (f"{dead} columns had no input in calibration, and were weighted evenly",)
                        if dead
                        else ()
                    )
                    tensor = StoredTensor(type=output.format, shape=output.shape, pieces=tuple(stored))
                    yield output, EncodedTensor(tensor=tensor, notes=notes)
