"""What the stages that run the model share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from cluster.blobs import Blob
from cluster.documents import Value
from cluster.outputs import Context, Output, Ref
from workers.data.windows import unpack_array
from workers.model.network import Network
from workers.weights import Weights

if TYPE_CHECKING:
    from workers.model.runner import BlockRunner
    from workers.model.states import State


class Hidden(Value):
    """For each window of a shard: its State after a range of blocks, or after the last, the head's inputs."""

    windows: Blob


@contextmanager
def running(network: Network, weights: Weights, context: Context) -> Iterator["BlockRunner"]:
    from workers.devices import assigned_devices
    from workers.model.runner import BlockRunner

    with assigned_devices(context) as (device, *_):
        yield BlockRunner(network, weights, context, device)


class ModelOutput(Output):
    network: Network
    weights: Weights
    device: str


class RangeOutput(ModelOutput):
    first_block: int
    end_block: int

    @property
    def blocks(self) -> range:
        return range(self.first_block, self.end_block)

    @property
    def is_last(self) -> bool:
        return self.end_block == self.network.block_count


class Pass(RangeOutput):
    """One shard of windows going through one range of blocks."""

    start: Blob | Ref  # The shard's tokens, or the Hidden that the range before left.

    def begin(self, runner: "BlockRunner", context: Context) -> list["State"]:
        if isinstance(self.start, Blob):
            return runner.start(unpack_array(context.blobs.get(self.start)))
        return list(runner.load(context.load(self.start, Hidden).windows))
