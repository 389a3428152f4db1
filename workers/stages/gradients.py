"""Passes the loss back through the source, a range of blocks at a time.

Labels are sampled from the model itself, so squared gradients estimate its Fisher information.
"""

from cluster.blobs import Blob
from cluster.outputs import Context, Ref
from workers.data.windows import scored_positions
from workers.stages.passes import Hidden, ModelOutput, RangeOutput, running
from workers.statistics.replay import BlockInputs

SENSITIVITY_STAGE = "weigh"  # Its name in job records and in `--json`.


class Sampled(Hidden):
    """`windows` has the gradient at the head's inputs."""

    predictions: Blob  # For each window's scored positions: those inputs, the labels, and the log totals.


class SampleLabels(ModelOutput):
    stage = SENSITIVITY_STAGE

    inputs: Ref  # The BlockInputs of the last range.
    seed: int

    def make(self, context: Context) -> Sampled:
        import torch

        from quantfleet_kernels.metrics import sample_labels

        with running(self.network, self.weights, context) as runner:
            whole = torch.stack(
                runner.load(context.load(self.inputs, BlockInputs).blocks[self.network.block_count])
            )
            scored = scored_positions(whole.shape[1])
            hidden, gradient = whole[:, scored].flatten(0, 1), torch.zeros_like(whole)
            drawn = sample_labels(runner.logit_slices(hidden), self.seed)
            for start, rows in runner.head_rows():
                at_inputs = runner.product_gradient(hidden @ rows.T, start, *drawn) @ rows
                gradient[:, scored] += at_inputs.unflatten(0, (len(whole), -1))
        by_window = list(zip(*(each.chunk(len(whole)) for each in (hidden, *drawn)), strict=True))
        windows = runner.store([[each] for each in gradient])
        return Sampled(windows=windows, predictions=runner.store(by_window))


class Gradients(Hidden):
    """One for each float tensor of a window's State. `windows` has those where the range starts."""

    blocks: dict[int, Blob]  # At each block's output, or for the last block, at the head's inputs.


class PassBack(RangeOutput):
    stage = SENSITIVITY_STAGE

    inputs: Ref  # BlockInputs
    above: Ref  # The Hidden that holds the gradient where the range ends.

    def make(self, context: Context) -> Gradients:
        inputs, kept = context.load(self.inputs, BlockInputs), {}
        with running(self.network, self.weights, context) as runner:
            gradients = runner.load(context.load(self.above, Hidden).windows)
            for block in runner.blocks(self.blocks[::-1]):
                kept[block] = runner.store(gradients)
                windows = zip(runner.load(inputs.blocks[block]), gradients, strict=True)
                gradients = [runner.step_back(block, *window) for window in windows]
        return Gradients(windows=runner.store(gradients), blocks=kept)
