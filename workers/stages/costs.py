"""Estimates the KL that each candidate type of each matrix would add."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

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


class Candidates(Value):
    name: str  # In the file. Experts share one, and their costs are summed.
    values: Values
    index: int  # In their batch.
    encoded: dict[str, Ref]  # By type.

    @property
    def module(self) -> str:
        return self.values.batch.modules[self.index]


class Costs(Value):
    by_tensor: dict[str, dict[str, float]]  # By Candidates.name, then type.


def _costs(
    candidates: Candidates, gradients_of: GradientsOf, context: Context, on: "Device"
) -> dict[str, float]:
    import torch

    from quantfleet_kernels.metrics import error_cost

    pieces = {
        kind: context.load(ref, Encodings).rows(candidates.index).read_pieces(context)
        for kind, ref in candidates.encoded.items()
    }
    costs, start = dict.fromkeys(pieces, 0.0), 0
    for piece in candidates.values.pieces(candidates.index, context):
        rows = torch.tensor(piece, device=on)
        gradients = gradients_of(rows, start)
        for kind, decoded in pieces.items():
            costs[kind] += error_cost(gradients, torch.from_numpy(next(decoded)).to(on) - rows)
        start += len(rows)
    return costs


def _matrix_gradients(seen: list[tuple["Tensor", "Tensor"]], rows: "Tensor", start: int) -> "Tensor":
    import torch

    by_window = [outputs[:, start : start + len(rows)].T @ inputs for inputs, outputs in seen]
    return torch.stack(by_window or [torch.zeros_like(rows)], dim=1)


def _as_stored(
    own: Candidates, seen: list[tuple["Tensor", "Tensor"]], context: Context
) -> list[tuple["Tensor", "Tensor"]]:
    of_inputs = input_map(own.values.consumes, column_order(own.values.to_gguf), own.index, context)
    of_outputs = own.values.gradient_map(own.index, context)
    return [
        (of_inputs(inputs.flatten(0, -2)), of_outputs(outputs.flatten(0, -2))) for inputs, outputs in seen
    ]


class EstimateBlockCosts(ModelOutput):
    stage = SENSITIVITY_STAGE

    block: int
    inputs: tuple[Ref, ...]  # BlockInputs, for each shard.
    gradients: tuple[Ref, ...]
    candidates: tuple[Candidates, ...]

    def make(self, context: Context) -> Costs:
        totals: dict[str, dict[str, float]] = defaultdict(dict)
        with running(self.network, self.weights, context) as runner:
            by_module = self._replay(runner, context)
            for own in self.candidates:
                seen = _as_stored(own, by_module[own.module], context)
                for kind, cost in _costs(
                    own, partial(_matrix_gradients, seen), context, runner.device
                ).items():
                    totals[own.name][kind] = cost + totals[own.name].get(kind, 0)
        return Costs(by_tensor=totals)

    def _replay(self, runner: "BlockRunner", context: Context) -> dict[str, list[tuple["Tensor", "Tensor"]]]:
        """Each matrix's inputs, and the gradient at its outputs, in each window that reaches it."""
        seen: dict[str, list[tuple[Tensor, Tensor]]] = {own.module: [] for own in self.candidates}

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

    candidates: Candidates
    lookups: tuple[tuple[Blob, Ref], ...]  # For each shard, its tokens and the first range's Gradients.
    predictions: tuple[Ref, ...]  # For each shard, its Sampled.

    def make(self, context: Context) -> Costs:
        with running(self.network, self.weights, context) as runner:
            costs = _costs(self.candidates, self._gradients(runner, context), context, runner.device)
        return Costs(by_tensor={self.candidates.name: costs})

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
