"""Passes the loss back through the source, a range of blocks at a time.

Labels are sampled from the model itself, so squared gradients estimate its Fisher information.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Self

from pydantic import SerializeAsAny

from cluster.blobs import Blob
from cluster.outputs import Context, Output, Ref
from workers.architectures.base import Architecture
from workers.data.windows import scored_positions
from workers.stages.collect import BlockInputs
from workers.stages.passes import States, load_states, store_states
from workers.weights import StoredWeights, WeightReader

if TYPE_CHECKING:
    import torch

    from workers.forward import BlockRunner


class Sampled(States):
    """`hidden` is the gradient at the head's input. The rest is for each scored position."""

    labels: Blob
    log_totals: Blob


class SampleLabels(Output):
    stage = "weigh"

    architecture: SerializeAsAny[Architecture]
    weights: StoredWeights
    inputs: Ref  # The last range's BlockInputs.
    seed: int
    device: str

    @classmethod
    def build(cls, batch: Sequence[Self], context: Context) -> Iterator[tuple[Self, Sampled]]:
        import torch

        from quantfleet_kernels.sensitivity import loss_gradient, sample_labels
        from workers.devices import assigned_devices

        for output in batch:
            with assigned_devices(context) as (device, *_):
                hidden = load_states(context.load(output.inputs, BlockInputs).of(None), context, device)
                scored = scored_positions(hidden.shape[1])
                labels, log_totals = sample_labels(
                    hidden[:, scored], output._head(context, device), output.seed
                )
                gradient = torch.zeros_like(hidden)
                gradient[:, scored] = loss_gradient(
                    hidden[:, scored], output._head(context, device), labels, log_totals
                )
            blobs = (store_states(tensor, context) for tensor in (gradient, labels, log_totals))
            yield output, Sampled(hidden=next(blobs), labels=next(blobs), log_totals=next(blobs))

    def _head(self, context: Context, device: "torch.device") -> Iterator["torch.Tensor"]:
        import torch

        pieces = WeightReader(self.weights, context).pieces(self.architecture.head)
        return (torch.tensor(rows, device=device) for rows in pieces)


class Gradients(States):
    """`hidden` is the gradient where the range begins."""

    blocks: dict[int, Blob]  # At each block's output.


class PassBack(Output):
    stage = "weigh"

    architecture: SerializeAsAny[Architecture]
    weights: StoredWeights
    first_block: int
    end_block: int
    inputs: Ref  # BlockInputs
    above: Ref  # The States that hold the gradient where the range ends.
    device: str

    @classmethod
    def build(cls, batch: Sequence[Self], context: Context) -> Iterator[tuple[Self, Gradients]]:
        import torch

        from workers.devices import assigned_devices
        from workers.forward import BlockRunner

        for output in batch:
            with assigned_devices(context) as (device, *_):
                runner = BlockRunner(output.architecture, WeightReader(output.weights, context), device)
                inputs, kept = context.load(output.inputs, BlockInputs), {}
                gradient = load_states(context.load(output.above, States).hidden, context, device)
                for block in runner.blocks(range(output.first_block, output.end_block)[::-1]):
                    windows = zip(load_states(inputs.of(block), context, device), gradient, strict=True)
                    pairs = [output._through(runner, block, *window) for window in windows]
                    leaving, gradient = (torch.cat(each) for each in zip(*pairs, strict=True))
                    kept[block] = store_states(leaving, context)
            yield output, Gradients(hidden=store_states(gradient, context), blocks=kept)

    def _through(
        self, runner: "BlockRunner", block: int, window: "torch.Tensor", gradient: "torch.Tensor"
    ) -> tuple["torch.Tensor", ...]:
        """The gradients at the block's output and input."""
        import torch

        with torch.enable_grad():
            entering = window[None].requires_grad_()
            leaving = runner.layer(block, entering)(entering)
            top = runner.final_norm(leaving) if block == self.architecture.block_count - 1 else leaving
            return torch.autograd.grad(top, [leaving, entering], gradient[None])
