"""What is stored so that one block can be run again on the calibration text, and what such a run needs."""

from cluster.blobs import Blob
from cluster.documents import Shared, Value
from cluster.outputs import Ref
from workers.containers.gguf.transforms import ValueHeads
from workers.model.network import Network
from workers.statistics.folding import Folding
from workers.weights import Weights


def loop_of(mixture: str) -> str:
    """The module that runs a mixture's experts."""
    return f"{mixture}.loop"


class BlockInputs(Value):
    """One shard, in one range of blocks. Each blob has an item for each window."""

    windows: int
    blocks: dict[int, Blob]  # The State that enters each block.
    mixtures: dict[str, Blob]  # The arguments of each loop over experts.
    head: Blob | None  # The head's inputs, after the last range.


class Replay(Shared):
    network: Network
    block: int | None  # None is the head.
    weights: Weights
    shards: tuple[Ref, ...]  # Each is a BlockInputs.
    mixture: str | None = None  # Set if the weights are a few of its experts, which are run alone.


class MatrixInput(Value):
    """What a Hessian is of: one input, in the order and at the scale of the columns being encoded."""

    module: str  # The first of those that read it.
    columns: int
    order: ValueHeads | None = None
    folding: Folding | None = None
