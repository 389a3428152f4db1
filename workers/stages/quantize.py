"""Encodes tensors. A task reads each tensor of its block once, and encodes it for every variant."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from pydantic import SerializeAsAny

from cluster.blobs import Blob
from cluster.documents import Shared, Value
from cluster.outputs import Context, Output, Ref
from cluster.parallel import read_ahead
from quantfleet_kernels.formats import ALL_FORMATS, KERNEL_REVISION
from workers.architectures.base import Architecture
from workers.architectures.transforms import Transform, ValueHeads
from workers.stages.statistics import Folding, Imatrices, Importance
from workers.tensors import StoredTensor, piece_rows, row_sizes
from workers.weights import StoredWeights

if TYPE_CHECKING:
    from workers.solving import Solver

_PIECES_AT_ONCE_ON_A_GPU = 16  # A sweep is parallel over rows, and one piece has too few to fill a GPU.


class BlockActivity(Shared):
    """All that is needed to replay one block on the calibration text, and so rebuild its Hessians."""

    architecture: SerializeAsAny[Architecture]
    block: int | None  # None is the head.
    weights: StoredWeights
    shards: tuple[Ref, ...]  # Each is a BlockInputs.
    is_experts: bool = False  # The weights are the router and some experts, which are replayed alone.


class MatrixInput(Value):
    name: str  # The first of the matrices that read it.
    shuffle: ValueHeads | None = None
    folding: Folding | None = None


class Feedback(Value):
    activity: BlockActivity
    input: MatrixInput


class Outcome(Value):
    """What the solver met that the plan could not know."""

    method: str | None = None  # Set if it is not the planned one.
    notes: tuple[str, ...] = ()


class EncodedTensor(Value):
    tensor: StoredTensor
    outcome: Outcome
    row_sizes: Blob | None  # If it is quantized: the root mean square of each row that it stands for.


class Values(Value):
    """The numbers to encode: a source tensor, with AWQ's scales folded in, in the container's form."""

    source: StoredTensor
    from_gguf: SerializeAsAny[Transform] | None = None
    to_gguf: SerializeAsAny[Transform] | None = None
    is_transposed: bool = False  # Its outputs are along the last axis.
    consumes: Folding | None = None
    produces: Folding | None = None
    offset: float = 0  # A norm may multiply by offset + weight.

    def pieces(self, context: Context) -> Iterator[np.ndarray]:
        if not (self.from_gguf or self.to_gguf or self.consumes or self.produces):
            yield from self.source.read_pieces(context)
            return
        whole = self.source.read(context)
        whole = self.from_gguf.from_gguf(whole) if self.from_gguf else whole
        matrix = whole.T if self.is_transposed else whole
        if self.consumes:
            matrix *= self.consumes.load(context)
        if self.produces:
            matrix.T[:] = (matrix.T + self.offset) / self.produces.load(context) - self.offset
        whole = self.to_gguf.to_gguf(whole) if self.to_gguf else whole
        yield from np.split(whole.reshape(-1, whole.shape[-1]), np.cumsum(piece_rows(whole.shape))[:-1])


class Encode(Output):
    stage = "quantize"

    values: Values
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
                for each, factor in factors(activity, list(by_input), context, device):
                    yield from encoder.run(by_input[each], Solver(device, context.threads, factor))
                    del factor  # Before the next one is made.


def _by_activity(batch: Sequence[Encode]) -> list[tuple[BlockActivity, dict[MatrixInput, list[Encode]]]]:
    """A block has one activity for each calibration set."""
    groups: dict[tuple[Ref, ...], tuple[BlockActivity, dict[MatrixInput, list[Encode]]]] = {}
    for output in batch:
        if feedback := output.feedback:
            _, by_input = groups.setdefault(feedback.activity.shards, (feedback.activity, {}))
            by_input.setdefault(feedback.input, []).append(output)
    return list(groups.values())


class _Encoder:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._imatrices = Imatrices(context)

    def run(self, outputs: Sequence[Encode], solver: "Solver") -> Iterator[tuple[Any, EncodedTensor]]:
        by_tensor: dict[Values, list[Encode]] = {}
        for output in outputs:
            by_tensor.setdefault(output.values, []).append(output)
        reads = read_ahead(rows for values in by_tensor for rows in values.pieces(self._context))
        for variants in by_tensor.values():
            pieces = islice(reads, len(piece_rows(variants[0].shape)))
            yield from zip(variants, self._encode_tensor(variants, pieces, solver), strict=True)

    def _importance(self, output: Encode) -> np.ndarray | None:
        if output.importance is None:
            return None
        importance, folding = self._imatrices.importance(output.importance), output.values.consumes
        return importance / folding.load(self._context) ** 2 if folding else importance

    def _encode_tensor(
        self, variants: list[Encode], pieces: Iterator[np.ndarray], solver: "Solver"
    ) -> Iterator[EncodedTensor]:
        weights = [self._importance(output) for output in variants]
        stored: list[list[Blob]] = [[] for _ in variants]
        fed_back: list[list[bool]] = [[] for _ in variants]
        sizes, is_quantized = [], [not ALL_FORMATS[output.format].is_float for output in variants]
        while group := list(islice(pieces, _PIECES_AT_ONCE_ON_A_GPU if solver.is_on_gpu else 1)):
            rows = np.concatenate(group) if len(group) > 1 else group[0]
            sizes += [row_sizes(rows)] if any(is_quantized) else []
            for index, output in enumerate(variants):
                codes, is_fed_back = solver.solve(
                    rows, ALL_FORMATS[output.format], weights[index], output.tensor_scale
                )
                parts = np.split(codes, np.cumsum([len(piece) for piece in group])[:-1])
                stored[index] += [self._context.blobs.put(part.reshape(-1).data) for part in parts]
                fed_back[index].append(is_fed_back)
        sized = self._context.blobs.put(np.concatenate(sizes).tobytes()) if sizes else None
        for output, importance, blobs, chosen in zip(variants, weights, stored, fed_back, strict=True):
            tensor = StoredTensor(type=output.format, shape=output.shape, pieces=tuple(blobs))
            outcome = _outcome(output, importance, chosen, solver)
            if output.importance and self._imatrices.is_cold(output.importance):
                outcome = Outcome(
                    method="rtn", notes=("no calibration token reached it, so made without data",)
                )
            yield EncodedTensor(
                tensor=tensor,
                outcome=outcome,
                row_sizes=None if ALL_FORMATS[output.format].is_float else sized,
            )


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
