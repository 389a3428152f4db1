"""What collecting and evaluating share: one shard of windows going through one range of blocks."""

from typing import TYPE_CHECKING

from pydantic import SerializeAsAny

from cluster.blobs import Blob
from cluster.documents import Value
from cluster.outputs import Context, Output, Ref
from workers.architectures.base import Architecture
from workers.data.windows import pack_array, unpack_array
from workers.weights import WeightReader, Weights

if TYPE_CHECKING:
    import torch

    from workers.forward import BlockRunner


class States(Value):
    """Hidden states after a range. After the last, they have been through the final norm."""

    hidden: Blob


class Pass(Output):
    architecture: SerializeAsAny[Architecture]
    weights: Weights
    first_block: int
    end_block: int
    start: Blob | Ref  # The shard's tokens, or the States that the range before left.
    device: str

    @property
    def blocks(self) -> range:
        return range(self.first_block, self.end_block)

    @property
    def is_last(self) -> bool:
        return self.end_block == self.architecture.block_count

    def begin(self, context: Context, device: "torch.device") -> tuple["BlockRunner", "torch.Tensor"]:
        from workers.forward import BlockRunner

        runner = BlockRunner(self.architecture, WeightReader(self.weights, context), device)
        if isinstance(self.start, Blob):
            return runner, runner.embed(unpack_array(context.blobs.get(self.start)))
        return runner, load_states(context.load(self.start, States).hidden, context, device)


def load_states(blob: Blob, context: Context, device: "torch.device") -> "torch.Tensor":
    import torch

    return torch.tensor(unpack_array(context.blobs.get(blob)), device=device)


def store_states(hidden: "torch.Tensor", context: Context) -> Blob:
    return context.blobs.put(pack_array(hidden.cpu().numpy()))
