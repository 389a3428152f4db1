"""Estimates the KL that each candidate type of each matrix would add."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from pydantic import SerializeAsAny

from cluster.blobs import Blob
from cluster.documents import Value
from cluster.outputs import Context, Output, Ref
from workers.architectures.base import Architecture
from workers.architectures.specs import TensorSpec
from workers.architectures.transforms import Transposed
from workers.data.windows import scored_positions
from workers.stages.collect import BlockInputs
from workers.stages.gradients import Gradients, Sampled
from workers.stages.passes import load_states
from workers.stages.quantize import EncodedTensor, Values
from workers.weights import StoredWeights, WeightReader

if TYPE_CHECKING:
    from torch import Tensor
    from torch import device as Device

# From a run of a matrix's rows, and where it starts, to its gradients [rows, windows, columns].
GradientsOf = Callable[["Tensor", int], "Tensor"]


class Candidates(Value):
    values: Values
    encoded: dict[str, Ref]  # By type.


class Costs(Value):
    by_tensor: dict[str, dict[str, float]]  # By GGUF name, then type. Experts are summed.


def _costs(
    candidates: Candidates, gradients_of: GradientsOf, context: Context, on: "Device"
) -> dict[str, float]:
    import torch

    from quantfleet_kernels.sensitivity import error_cost

    pieces = {
        kind: context.load(ref, EncodedTensor).tensor.read_pieces(context)
        for kind, ref in candidates.encoded.items()
    }
    costs, start = dict.fromkeys(pieces, 0.0), 0
    for piece in candidates.values.pieces(context):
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


def _in_gguf_order(spec: TensorSpec, inputs: "Tensor", outputs: "Tensor") -> tuple["Tensor", "Tensor"]:
    inputs, outputs = inputs.flatten(0, -2), outputs.flatten(0, -2)
    if spec.shuffle:
        return inputs[:, spec.shuffle.to_gguf(np.arange(spec.shape[1]))], outputs
    if spec.transform and not isinstance(spec.transform, Transposed):
        return inputs, outputs[:, spec.transform.to_gguf(np.arange(spec.shape[0]))]
    return inputs, outputs


class WeighBlock(Output):
    stage = "weigh"

    architecture: SerializeAsAny[Architecture]
    block: int
    weights: StoredWeights
    inputs: tuple[Ref, ...]  # BlockInputs, for each shard.
    gradients: tuple[Ref, ...]
    candidates: dict[str, Candidates]  # By TensorSpec.name.
    device: str

    @classmethod
    def build(cls, batch: Sequence[Self], context: Context) -> Iterator[tuple[Self, Costs]]:
        from workers.devices import assigned_devices

        for output in batch:
            totals: dict[str, dict[str, float]] = {}
            with assigned_devices(context) as (on, *_):
                for spec, seen in output._replay(context, on).items():
                    costs = _costs(
                        output.candidates[spec.name], partial(_matrix_gradients, seen), context, on
                    )
                    before = totals.get(spec.gguf, {})
                    totals[spec.gguf] = {kind: cost + before.get(kind, 0) for kind, cost in costs.items()}
            yield output, Costs(by_tensor=totals)

    def _replay(self, context: Context, on: "Device") -> dict[TensorSpec, list[tuple["Tensor", "Tensor"]]]:
        """Each matrix's inputs, and the gradient at its outputs, in each window that reaches it."""
        import torch

        from workers.forward import BlockRunner

        specs = self.architecture.tensors_of_block(self.block)
        seen: dict[TensorSpec, list[tuple[Tensor, Tensor]]] = {
            s: [] for s in specs if s.name in self.candidates
        }

        def watch(spec: TensorSpec, _: Any, inputs: tuple["Tensor", ...], outputs: "Tensor") -> None:
            entering = inputs[0].detach()
            outputs.register_hook(
                lambda gradient: seen[spec].append(_in_gguf_order(spec, entering, gradient))
            )

        runner = BlockRunner(self.architecture, WeightReader(self.weights, context), on)
        with ExitStack() as stack:
            stack.enter_context(runner.holding(specs))
            stack.enter_context(torch.enable_grad())
            for spec in seen:
                stack.enter_context(runner.module(spec.module).register_forward_hook(partial(watch, spec)))
            for inputs, gradients in zip(self.inputs, self.gradients, strict=True):
                blobs = (
                    context.load(inputs, BlockInputs).of(self.block),
                    context.load(gradients, Gradients).blocks[self.block],
                )
                for window, gradient in zip(*(load_states(blob, context, on) for blob in blobs), strict=True):
                    entering = window[None].requires_grad_()
                    runner.layer(self.block, entering)(entering).backward(gradient[None])
        return seen


class WeighEnd(Output):
    """The embeddings or the head. Tied embeddings have the gradients of both."""

    stage = "weigh"

    gguf: str
    candidates: Candidates
    lookups: tuple[tuple[Blob, Ref], ...]  # For each shard, its tokens and the first range's Gradients.
    predictions: tuple[tuple[Ref, Ref], ...]  # For each shard, the last range's BlockInputs and Sampled.
    device: str

    @classmethod
    def build(cls, batch: Sequence[Self], context: Context) -> Iterator[tuple[Self, Costs]]:
        from workers.devices import assigned_devices

        for output in batch:
            with assigned_devices(context) as (on, *_):
                costs = _costs(output.candidates, output._gradients(context, on), context, on)
            yield output, Costs(by_tensor={output.gguf: costs})

    def _gradients(self, context: Context, on: "Device") -> GradientsOf:
        import torch

        from quantfleet_kernels.sensitivity import logit_gradient

        def windows(*blobs: Blob) -> Iterator[tuple["Tensor", ...]]:
            return zip(*(load_states(blob, context, on) for blob in blobs), strict=True)

        lookups = [
            each
            for tokens, ref in self.lookups
            for each in windows(tokens, context.load(ref, Gradients).hidden)
        ]
        predictions: list[tuple[Tensor, ...]] = []
        for inputs, ref in self.predictions:
            sampled = context.load(ref, Sampled)
            predictions += windows(
                context.load(inputs, BlockInputs).of(None), sampled.labels, sampled.log_totals
            )

        def gradients_of(rows: "Tensor", start: int) -> "Tensor":
            total = rows.new_zeros(len(rows), max(len(lookups), len(predictions)), rows.shape[1])
            for number, (hidden, labels, log_totals) in enumerate(predictions):
                scored = hidden[scored_positions(len(hidden))]
                total[:, number] = logit_gradient(scored, rows, start, labels, log_totals).T @ scored
            for number, (tokens, gradient) in enumerate(lookups):
                inside = (tokens >= start) & (tokens < start + len(rows))
                # A product, since adding by index is not deterministic on a GPU.
                used, places = tokens[inside].long().unique(return_inverse=True)
                total[used - start, number] += (
                    places == torch.arange(len(used), device=on)[:, None]
                ).float() @ gradient[inside]
            return total

        return gradients_of
