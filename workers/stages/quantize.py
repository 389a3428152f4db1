"""Encodes tensors. A task reads each tensor of its block once, and encodes it for every variant."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cache, partial
from itertools import islice
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from pydantic import SerializeAsAny

from cluster.blobs import Blob
from cluster.documents import Value
from cluster.outputs import Context, Output, Ref
from cluster.parallel import read_ahead
from quantfleet_kernels.formats import FORMATS, KERNEL_REVISION
from workers.architectures.base import Architecture
from workers.architectures.transforms import Transform
from workers.stages.collect import load_imatrix
from workers.tensors import StoredTensor, piece_rows
from workers.weights import SourceWeights

if TYPE_CHECKING:
    from workers.solving import Solver

_PIECES_AT_ONCE_ON_A_GPU = 16  # A sweep is parallel over rows, and one piece has too few to fill a GPU.


class Importance(Value):
    imatrix: Ref | Blob
    entry: str


class BlockActivity(Value):
    """All that is needed to replay one block on the calibration text, and so rebuild its Hessians."""

    architecture: SerializeAsAny[Architecture]
    block: int | None  # None is the head.
    weights: SourceWeights
    shards: tuple[Ref, ...]  # Each is a BlockInputs.


class Feedback(Value):
    activity: BlockActivity
    input: str  # The first of the matrices that read this input.


class Outcome(Value):
    """What the solver met that the plan could not know."""

    method: str | None = None  # Set if it is not the planned one.
    notes: tuple[str, ...] = ()


class EncodedTensor(Value):
    tensor: StoredTensor
    outcome: Outcome


def _gguf_rows(source: StoredTensor, transform: Transform | None, context: Context) -> Iterator[np.ndarray]:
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
    feedback: Feedback | None
    tensor_scale: float
    device: str
    kernel_revision: int = KERNEL_REVISION

    @classmethod
    def build(cls, batch: Sequence[Self], context: Context) -> Iterator[tuple[Self, EncodedTensor]]:
        from workers.solving import Solver

        with ExitStack() as stack:
            device = None
            # Without error feedback a CPU worker needs no torch, which is slow to import.
            if any(output.feedback or output.device != "cpu" for output in batch):
                from workers.devices import assigned_devices

                device = stack.enter_context(assigned_devices(context))[0]
            encoder = _Encoder(context)
            if plain := [output for output in batch if not output.feedback]:
                yield from encoder.run(plain, Solver(device, context.threads))
            for activity, by_input in _by_activity(batch):
                from workers.hessians import factors

                assert device is not None
                for name, factor in factors(activity, list(by_input), context, device):
                    yield from encoder.run(by_input[name], Solver(device, context.threads, factor))
                    del factor  # Before the next one is made.


def _by_activity(batch: Sequence[Encode]) -> list[tuple[BlockActivity, dict[str, list[Encode]]]]:
    """A block has one activity for each calibration set."""
    groups: dict[tuple[Ref, ...], tuple[BlockActivity, dict[str, list[Encode]]]] = {}
    for output in batch:
        if feedback := output.feedback:
            _, by_input = groups.setdefault(feedback.activity.shards, (feedback.activity, {}))
            by_input.setdefault(feedback.input, []).append(output)
    return list(groups.values())


class _Encoder:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._imatrix = cache(partial(load_imatrix, context=context))

    def run(self, outputs: Sequence[Encode], solver: "Solver") -> Iterator[tuple[Any, EncodedTensor]]:
        by_tensor: dict[tuple[StoredTensor, Transform | None], list[Encode]] = {}
        for output in outputs:
            by_tensor.setdefault((output.source, output.transform), []).append(output)
        reads = read_ahead(rows for tensor in by_tensor for rows in _gguf_rows(*tensor, self._context))
        for variants in by_tensor.values():
            pieces = islice(reads, len(piece_rows(variants[0].shape)))
            yield from zip(variants, self._encode_tensor(variants, pieces, solver), strict=True)

    def _importance(self, output: Encode) -> np.ndarray | None:
        wanted = output.importance
        return self._imatrix(wanted.imatrix).importance(wanted.entry) if wanted else None

    def _encode_tensor(
        self, variants: list[Encode], pieces: Iterator[np.ndarray], solver: "Solver"
    ) -> Iterator[EncodedTensor]:
        weights = [self._importance(output) for output in variants]
        stored: list[list[Blob]] = [[] for _ in variants]
        fed_back: list[list[bool]] = [[] for _ in variants]
        while group := list(islice(pieces, _PIECES_AT_ONCE_ON_A_GPU if solver.is_on_gpu else 1)):
            rows = np.concatenate(group) if len(group) > 1 else group[0]
            for index, output in enumerate(variants):
                codes, is_fed_back = solver.solve(
                    rows, FORMATS[output.format], weights[index], output.tensor_scale
                )
                parts = np.split(codes, np.cumsum([len(piece) for piece in group])[:-1])
                stored[index] += [self._context.blobs.put(part.reshape(-1).data) for part in parts]
                fed_back[index].append(is_fed_back)
        for output, importance, blobs, chosen in zip(variants, weights, stored, fed_back, strict=True):
            tensor = StoredTensor(type=output.format, shape=output.shape, pieces=tuple(blobs))
            yield EncodedTensor(tensor=tensor, outcome=_outcome(output, importance, chosen, solver))


def _outcome(
    output: Encode, importance: np.ndarray | None, fed_back: list[bool], solver: "Solver"
) -> Outcome:
    notes = []
    if importance is not None and (dead := int((importance == 0).sum())):
        notes.append(f"{dead} columns had no input in calibration, and were weighted evenly")
    if not output.feedback or all(fed_back):
        return Outcome(notes=tuple(notes))
    if solver.factor is None:
        notes.append("its Hessian could not be factored, even with more damping")
    else:
        share = f"in {fed_back.count(False)} of {len(fed_back)} slices of rows, " if any(fed_back) else ""
        notes.append(f"{share}imatrix did better than error feedback on held-out calibration text")
    return Outcome(method=None if any(fed_back) else "imatrix", notes=tuple(notes))
