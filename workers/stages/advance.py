"""Takes a shard of calibration text through one block, for the best effort to solve the next one on."""

from cluster.outputs import Context, Ref
from workers.stages.passes import Pass, running
from workers.statistics.replay import BlockInputs


class Advance(Pass):
    """It starts from tokens, or from the BlockInputs that the one before it left."""

    stage = "quantize"

    def make(self, context: Context) -> BlockInputs:
        with running(self.network, self.weights, context) as runner:
            if isinstance(self.start, Ref):
                states = runner.load(context.load(self.start, BlockInputs).blocks[self.first_block])
            else:
                states = self.begin(runner, context)
            for block in runner.blocks(self.blocks):
                states = [runner.step(block, state) for state in states]
        return BlockInputs(windows=len(states), blocks={self.end_block: runner.store(states, halved=True)})
