"""Encodes tensors. A task reads each tensor of its block once, and encodes it for every variant."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from cluster.outputs import Context, Output
from cluster.packs import Packer
from cluster.parallel import read_ahead
from quantfleet_kernels.formats import ALL_FORMATS, KERNEL_REVISION, TILE
from workers.containers.base import Field
from workers.containers.gguf.transforms import column_order
from workers.containers.safetensors.fields import take_apart
from workers.encodings import EncodedTensor, Encodings, Outcome
from workers.statistics.importance import Importance, ImportanceReader
from workers.statistics.replay import MatrixInput, MatrixOutput, Replay
from workers.tensors import piece_rows, row_sizes
from workers.values import Values

if TYPE_CHECKING:
    from quantfleet_kernels.moments import GradientMoments
    from workers.solving import Solver

_PIECES_AT_ONCE_ON_A_GPU = 16  # A sweep is parallel over rows, and one piece has too few to fill a GPU.


class Encode(Output):
    """A batch of tensors in one type."""

    stage = "quantize"
    revision = 5

    values: Values
    shape: tuple[int, ...]
    format: str
    scales_type: str | None  # Set if codes and scales are kept apart, as safetensors have them.
    importance: Importance | None  # None asks for data-free quantization.
    replay: Replay | None  # It gives the Hessians for error feedback.
    # The source's, if `replay` is of the quantized model. For a matrix that ends a block, it is of the next.
    reference: Replay | None = None
    joins_stream: bool = False  # Then it takes up the residual stream's drift too.
    keeps_rows: bool = False  # Beside its codes and scales, for later blocks or a measured mix to read.
    row_run: int | None = None  # How many neighbouring rows feed their errors back to each other.
    tensor_scales: tuple[float, ...]  # One for each tensor, or none.
    device: str
    kernel_revision: int = KERNEL_REVISION

    def input(self, index: int) -> MatrixInput:
        values, batch = self.values, self.values.batch
        order, is_routed = column_order(values.to_gguf), batch.first_expert is not None
        writer = MatrixOutput(batch.modules[0], values, self.shape[0], 1) if self.joins_stream else None
        return MatrixInput(
            batch.inputs[index], self.shape[-1], order, values.consumes, index, is_routed, writer
        )

    @property
    def rows(self) -> MatrixOutput | None:
        count, module = math.prod(self.shape[:-1]), self.values.batch.modules[0]
        return MatrixOutput(module, self.values, count, self.row_run) if self.row_run else None

    @classmethod
    def build(cls, batch: Sequence[Self], context: Context) -> Iterator[tuple[Any, Encodings]]:
        from workers.solving import Solver

        with ExitStack() as stack:
            device = None
            # Without error feedback a CPU worker needs no torch, which is slow to import.
            if any(output.replay or output.device != "cpu" for output in batch):
                from workers.devices import assigned_devices

                device = stack.enter_context(assigned_devices(context))[0]
            plain, encoder = list[_Job](), _Encoder(context)
            by_replay: dict[tuple[Replay, Replay | None], _JobsByInput] = defaultdict(
                lambda: defaultdict(list)
            )
            for output in batch:
                writer = _Writer(output, stack.enter_context(Packer(context.blobs)))
                for index in range(len(output.values.batch.tensors)):
                    replay = output.replay
                    jobs = by_replay[replay, output.reference][output.input(index)] if replay else plain
                    jobs.append(_Job(writer, index))
            yield from encoder.run(plain, Solver(device, context.threads), {})
            for replays, by_input in by_replay.items():
                from workers.statistics.hessians import BlockMoments

                assert device is not None
                outputs = (job.writer.output.rows for jobs in by_input.values() for job in jobs)
                moments = BlockMoments(*replays, by_input, filter(None, outputs), context, device)
                for each, jobs in by_input.items():
                    solver = Solver(device, context.threads, *moments.factors(each))
                    yield from encoder.run(jobs, solver, moments.gradients)
                    del solver  # Before the next factor is made.


class _Writer:
    """Packs one output's tensors, a tensor at a time."""

    def __init__(self, output: Encode, packer: Packer) -> None:
        self.output, self.format, self._packer = output, ALL_FORMATS[output.format], packer
        self._places: dict[Field, list[int]] = defaultdict(list)
        self._waiting: list[np.ndarray] = []  # Rows that are not yet taken apart.
        self._ended: dict[int, tuple[dict[Field, list[int]], Outcome | None, int | None]] = {}

    def _add(self, array: np.ndarray) -> int:
        return self._packer.add(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def _take_apart(self, rows: np.ndarray) -> None:
        if self.output.scales_type and len(rows):
            for field, array in take_apart(rows, self.format, self.output.scales_type).items():
                self._places[field].append(self._add(array))

    def add_rows(self, rows: np.ndarray) -> None:
        if self.output.keeps_rows or not self.output.scales_type:
            self._places["rows"].append(self._add(rows))
        if self.output.scales_type:  # A tile's scale and a word of zero points each span several rows.
            rows = np.concatenate([*self._waiting, rows])
            whole, *self._waiting = np.split(rows, [len(rows) - len(rows) % TILE])
            self._take_apart(whole)

    def end_tensor(self, index: int, outcome: Outcome | None, sizes: list[np.ndarray]) -> Encodings | None:
        """Returns the output's result after its last tensor."""
        if self._waiting:
            self._take_apart(self._waiting.pop())
        sized = None if self.format.is_float else self._add(np.concatenate(sizes))
        self._ended[index] = self._places, outcome, sized
        self._places = defaultdict(list)
        if len(self._ended) < len(self.output.values.batch.tensors):
            return None
        spans = self._packer.finish()
        tensors = tuple(
            EncodedTensor(
                fields={field: tuple(spans[at] for at in each) for field, each in places.items()},
                outcome=outcome,
                row_sizes=None if sized is None else spans[sized],
            )
            for _, (places, outcome, sized) in sorted(self._ended.items())
        )
        return Encodings(type=self.output.format, shape=self.output.shape, tensors=tensors)


class _Job(NamedTuple):
    writer: _Writer
    number: int  # In the output's batch.


_JobsByInput = dict[MatrixInput, list[_Job]]


class _Encoder:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._importances = ImportanceReader(context)

    def run(
        self, jobs: Sequence[_Job], solver: "Solver", gradients: Mapping[MatrixOutput, "GradientMoments"]
    ) -> Iterator[tuple[Encode, Encodings]]:
        by_tensor: dict[tuple[Values, int, MatrixOutput | None], list[_Writer]] = defaultdict(list)
        for writer, index in jobs:
            by_tensor[writer.output.values, index, writer.output.rows].append(writer)
        reads = read_ahead(
            rows for values, index, _ in by_tensor for rows in values.pieces(index, self._context)
        )
        with closing(reads):
            for (_, index, output), writers in by_tensor.items():
                pieces: Iterable[np.ndarray] = islice(reads, len(piece_rows(writers[0].output.shape)))
                own = solver
                if output and solver.factor:
                    own = solver.for_matrix(pieces := list(pieces), gradients[output])
                yield from self._encode_tensor(writers, index, iter(pieces), own)

    def _importance(self, output: Encode, index: int) -> np.ndarray | None:
        if output.importance is None:
            return None
        values = output.values
        importance = self._importances.read_or_even(output.importance, values.batch, index)
        if values.consumes:
            importance = importance / values.consumes.load(index, self._context) ** 2
        return order.to_gguf(importance) if (order := column_order(values.to_gguf)) else importance

    def _encode_tensor(
        self, writers: list[_Writer], index: int, pieces: Iterator[np.ndarray], solver: "Solver"
    ) -> Iterator[tuple[Encode, Encodings]]:
        weights = [self._importance(writer.output, index) for writer in writers]
        fed_back: list[list[bool]] = [[] for _ in writers]
        sizes, is_quantized = [], not all(writer.format.is_float for writer in writers)
        at_once = None if solver.needs_all_rows else _PIECES_AT_ONCE_ON_A_GPU if solver.is_on_gpu else 1
        while group := list(islice(pieces, at_once)):
            rows = np.concatenate(group) if len(group) > 1 else group[0]
            sizes += [row_sizes(rows)] if is_quantized else []
            for writer, importance, chosen in zip(writers, weights, fed_back, strict=True):
                scale = scales[index] if (scales := writer.output.tensor_scales) else 1.0
                codes, by_slice = solver.solve_matrix(rows, writer.format, importance, scale)
                for part in np.split(codes, np.cumsum([len(piece) for piece in group])[:-1]):
                    writer.add_rows(part)
                chosen += by_slice
        for writer, importance, chosen in zip(writers, weights, fed_back, strict=True):
            output = writer.output
            outcome = _outcome(output, importance, chosen, solver)
            if (
                output.importance
                and self._importances.read(output.importance, output.values.batch, index) is None
            ):
                outcome = Outcome(
                    method="rtn", notes=("no calibration token reached it, so made without data",)
                )
            if encodings := writer.end_tensor(index, outcome if outcome.notes else None, sizes):
                yield output, encodings


def _outcome(
    output: Encode, importance: np.ndarray | None, fed_back: list[bool], solver: "Solver"
) -> Outcome:
    notes = []
    if importance is not None and (dead := int((importance == 0).sum())):
        notes.append(f"{dead} columns had no input in calibration, and were weighted evenly")
    if not output.replay or all(fed_back):
        return Outcome(notes=tuple(notes))
    if solver.factor is None:
        notes.append("its Hessian could not be factored, even with more damping")
    else:
        share = f"in {fed_back.count(False)} of {len(fed_back)} slices of rows, " if any(fed_back) else ""
        notes.append(f"{share}imatrix did better than error feedback on held-out calibration text")
    return Outcome(method=None if any(fed_back) else "imatrix", notes=tuple(notes))
