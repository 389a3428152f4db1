"""Encodes tensors. A task reads each tensor of its block once, and encodes it for every variant."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from pydantic import SerializeAsAny

from cluster.blobs import Blob
from cluster.documents import Value
from cluster.outputs import Context, Output, Ref
from cluster.parallel import read_ahead
from quantfleet_kernels.formats import ALL_FORMATS, KERNEL_REVISION
from workers.containers.gguf.transforms import Transform, column_order
from workers.statistics.folding import Folding
from workers.statistics.importance import Importance, ImportanceReader
from workers.statistics.replay import MatrixInput, Replay
from workers.tensors import StoredTensor, piece_rows, row_sizes

if TYPE_CHECKING:
    from workers.solving import Solver

_PIECES_AT_ONCE_ON_A_GPU = 16  # A sweep is parallel over rows, and one piece has too few to fill a GPU.


class Feedback(Value):
    replay: Replay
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
    from_gguf: SerializeAsAny[Transform] | None = None  # What a GGUF source has done to it.
    to_gguf: SerializeAsAny[Transform] | None = None
    consumes: Folding | None = None
    produces: Folding | None = None
    offset: float = 0  # A norm may multiply by offset + weight.

    @property
    def is_as_stored(self) -> bool:
        return self.from_gguf == self.to_gguf and not (self.consumes or self.produces)

    def folded(self, context: Context) -> np.ndarray:
        """In transformers' form."""
        whole = self.source.read(context)
        whole = self.from_gguf.from_gguf(whole) if self.from_gguf else whole
        if self.consumes:
            whole *= self.consumes.load(context)
        if self.produces:
            whole.T[:] = (whole.T + self.offset) / self.produces.load(context) - self.offset
        return whole

    def pieces(self, context: Context) -> Iterator[np.ndarray]:
        if self.is_as_stored:
            yield from self.source.read_pieces(context)
            return
        whole = self.to_gguf.to_gguf(self.folded(context)) if self.to_gguf else self.folded(context)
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
            batch_encoder = _BatchEncoder(context)
            if plain := [output for output in batch if not output.feedback]:
                yield from batch_encoder.run(plain, Solver(device, context.threads))
            for replay, by_input in _by_replay(batch):
                from workers.statistics.hessians import factors

                assert device is not None
                for each, factor in factors(replay, list(by_input), context, device):
                    yield from batch_encoder.run(by_input[each], Solver(device, context.threads, factor))
                    del factor  # Before the next one is made.


def _by_replay(batch: Sequence[Encode]) -> list[tuple[Replay, dict[MatrixInput, list[Encode]]]]:
    """A block has one replay for each calibration set."""
    groups: dict[tuple[Ref, ...], tuple[Replay, dict[MatrixInput, list[Encode]]]] = {}
    for output in batch:
        if feedback := output.feedback:
            _, by_input = groups.setdefault(feedback.replay.shards, (feedback.replay, {}))
            by_input.setdefault(feedback.input, []).append(output)
    return list(groups.values())


class _BatchEncoder:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._importances = ImportanceReader(context)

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
        importance, folding = self._importances.read_or_even(output.importance), output.values.consumes
        importance = importance / folding.load(self._context) ** 2 if folding else importance
        return order.to_gguf(importance) if (order := column_order(output.values.to_gguf)) else importance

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
            if output.importance and self._importances.read(output.importance) is None:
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
