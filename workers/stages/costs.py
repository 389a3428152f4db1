"""Estimates the KL that each candidate type of each matrix would add."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from cluster.blobs import Blob
from cluster.documents import Value
from cluster.outputs import Context, Ref
from workers.containers.gguf.transforms import column_order
from workers.data.windows import unpack_array
from workers.encodings import Encodings
from workers.stages.gradients import SENSITIVITY_STAGE, Gradients, Sampled
from workers.stages.passes import ModelOutput, running
from workers.statistics.replay import BlockInputs
from workers.values import Values, input_map

if TYPE_CHECKING:
    from torch import Tensor
    from torch import device as Device

    from workers.model.runner import BlockRunner

# From a run of a matrix's rows, and where it starts, to its gradients [rows, windows, columns].
GradientsOf = Callable[["Tensor", int], "Tensor"]
T = TypeVar("T")


class Candidate(Value):
    """A batch of tensors in one type. Each is an output of its own, so that all sizes share it."""

    name: str  # Tensors that must have one type share it, and their costs are summed.
    values: Values
    format: str
    encoded: Ref

    def costs(self, cost: float) -> "Costs":
        return Costs(by_tensor={self.name: {self.format: cost}})


class Costs(Value):
    by_tensor: dict[str, dict[str, float]]  # By Candidate.name, then type.


def _costs(
    rivals: Sequence[Candidate], index: int, gradients_of: GradientsOf, context: Context, on: "Device"
) -> np.ndarray:
    """For one tensor of the batch that they all encode."""
    import torch

    from quantfleet_kernels.metrics import error_cost

    pieces = [context.load(each.encoded, Encodings).rows(index).read_pieces(context) for each in rivals]
    costs, start = np.zeros(len(rivals)), 0
    for piece in rivals[0].values.pieces(index, context):
        rows = torch.tensor(piece, device=on)
        gradients = gradients_of(rows, start)
        costs += [error_cost(gradients, torch.from_numpy(next(each)).to(on) - rows) for each in pieces]
        start += len(rows)
    return costs


def _grouped(outputs: Iterable[T], key: Callable[[T], Hashable]) -> Iterable[list[T]]:
    groups: dict[Hashable, list[T]] = defaultdict(list)
    for output in outputs:
        groups[key(output)].append(output)
    return groups.values()


def _matrix_gradients(seen: list[tuple["Tensor", "Tensor"]], rows: "Tensor", start: int) -> "Tensor":
    import torch

    by_window = [outputs[:, start : start + len(rows)].T @ inputs for inputs, outputs in seen]
    return torch.stack(by_window or [torch.zeros_like(rows)], dim=1)


def _as_stored(
    values: Values, index: int, seen: list[tuple["Tensor", "Tensor"]], context: Context
) -> list[tuple["Tensor", "Tensor"]]:
    of_inputs = input_map(values.consumes, column_order(values.to_gguf), index, context)
    of_outputs = values.gradient_map(index, context)
    return [
        (of_inputs(inputs.flatten(0, -2)), of_outputs(outputs.flatten(0, -2))) for inputs, outputs in seen
    ]


class EstimateBlockCosts(ModelOutput):
    stage = SENSITIVITY_STAGE

    block: int
    inputs: tuple[Ref, ...]  # BlockInputs, for each shard.
    gradients: tuple[Ref, ...]
    candidate: Candidate

    @classmethod
    def build(cls, batch: Sequence[Self], context: Context) -> Iterator[tuple[Self, Costs]]:
        for outputs in _grouped(batch, lambda each: (each.block, each.gradients)):
            first, modules = outputs[0], {name for o in outputs for name in o.candidate.values.batch.modules}
            with running(first.network, first.weights, context) as runner:
                by_module = first._replay(modules, runner, context)
                for alike in _grouped(outputs, lambda each: each.candidate.values):
                    rivals, totals = [each.candidate for each in alike], np.zeros(len(alike))
                    for index, module in enumerate(rivals[0].values.batch.modules):
                        seen = _as_stored(rivals[0].values, index, by_module[module], context)
                        gradients_of = partial(_matrix_gradients, seen)
                        totals += _costs(rivals, index, gradients_of, context, runner.device)
                    yield from zip(alike, map(Candidate.costs, rivals, totals.tolist()), strict=True)

    def _replay(
        self, modules: set[str], runner: "BlockRunner", context: Context
    ) -> dict[str, list[tuple["Tensor", "Tensor"]]]:
        """Each matrix's inputs, and the gradient at its outputs, in each window that reaches it."""
        seen: dict[str, list[tuple[Tensor, Tensor]]] = {module: [] for module in modules}

        def watch(module: str, _: Any, inputs: tuple["Tensor", ...], outputs: "Tensor") -> None:
            entering = inputs[0].detach()
            outputs.register_hook(lambda gradient: seen[module].append((entering, gradient)))

        with ExitStack() as hooks:
            for block in runner.blocks([self.block]):
                for module in seen:
                    hooks.enter_context(runner.module(module).register_forward_hook(partial(watch, module)))
                for inputs, above in zip(self.inputs, self.gradients, strict=True):
                    blobs = context.load(inputs, BlockInputs).blocks, context.load(above, Gradients).blocks
                    for window in zip(*(runner.load(each[block]) for each in blobs), strict=True):
                        runner.step_back(block, *window)
        return seen


class EstimateVocabularyCosts(ModelOutput):
    """The embeddings or the head. Tied embeddings have the gradients of both."""

    stage = SENSITIVITY_STAGE

    candidate: Candidate
    lookups: tuple[tuple[Blob, Ref], ...]  # For each shard, its tokens and the first range's Gradients.
    predictions: tuple[Ref, ...]  # For each shard, its Sampled.

    @classmethod
    def build(cls, batch: Sequence[Self], context: Context) -> Iterator[tuple[Self, Costs]]:
        for alike in _grouped(batch, lambda each: (each.candidate.values, each.lookups, each.predictions)):
            first, rivals = alike[0], [each.candidate for each in alike]
            with running(first.network, first.weights, context) as runner:
                costs = _costs(rivals, 0, first._gradients(runner, context), context, runner.device)
            yield from zip(alike, map(Candidate.costs, rivals, costs.tolist()), strict=True)

    def _gradients(self, runner: "BlockRunner", context: Context) -> GradientsOf:
        import torch

        lookups, predictions = list[Any](), list[Any]()
        for shard, ref in self.lookups:
            windows = torch.tensor(unpack_array(context.blobs.get(shard)), device=runner.device)
            lookups += zip(windows, runner.load(context.load(ref, Gradients).windows), strict=True)
        for ref in self.predictions:
            predictions += runner.load(context.load(ref, Sampled).predictions)

        def gradients_of(rows: "Tensor", start: int) -> "Tensor":
            total = rows.new_zeros(len(rows), max(len(lookups), len(predictions)), rows.shape[1])
            for number, (hidden, *drawn) in enumerate(predictions):
                total[:, number] = runner.product_gradient(hidden @ rows.T, start, *drawn).T @ hidden
            for number, (tokens, (gradient, *_)) in enumerate(lookups):
                inside = (tokens >= start) & (tokens < start + len(rows))
                # A product, since adding by index is not deterministic on a GPU.
                used, places = tokens[inside].long().unique(return_inverse=True)
                is_at = places == torch.arange(len(used), device=rows.device)[:, None]
                total[used - start, number] += is_at.float() @ gradient[inside]
            return total

        return gradients_of
