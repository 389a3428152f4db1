"""What is stored so that one block can be run again on the calibration text, and what such a run needs."""

from typing import NamedTuple

from cluster.blobs import Blob
from cluster.documents import Shared, Value
from cluster.outputs import Ref
from workers.containers.gguf.transforms import ValueHeads
from workers.model.network import Network
from workers.statistics.folding import Folding
from workers.values import Values
from workers.weights import Weights


class BlockInputs(Value):
    """One shard, in one range of blocks."""

    windows: int
    # For each window, the State that enters a block. The head's inputs count as the block after the last.
    blocks: dict[int, Blob]


class Replay(Shared):
    network: Network
    first_block: int  # The nearest whose inputs are kept.
    block: int  # The head counts as the block after the last.
    weights: Weights  # Experts that are not among them are passed over.
    shards: tuple[Blob | Ref, ...]  # Tokens if it starts at the first block, or else BlockInputs.


class MatrixOutput(NamedTuple):
    """What gradients are taken at: one matrix's outputs, as the rows being encoded have them."""

    module: str
    values: Values
    rows: int
    run: int  # How many neighbouring rows make up for each other's errors.


class MatrixInput(NamedTuple):
    """What a Hessian is of: one input, in the order and at the scale of the columns being encoded."""

    module: str  # The first of those that read it.
    columns: int
    order: ValueHeads | None
    folding: Folding | None
    number: int  # In its batch.
    is_routed: bool  # An expert sees only some of each window's tokens.
    writer: MatrixOutput | None  # Its reader, if that is to take up the residual stream's drift.
