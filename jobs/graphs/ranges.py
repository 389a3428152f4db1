"""How a model's blocks are cut into ranges, and where their inputs are kept."""

from workers.model.model import Model
from workers.model.specs import Role, TensorSpec, parameters

# Longer ranges store fewer hidden states. Shorter ones lose less to a crash, and fit a node's cache.
_RANGE_BLOCKS = 8
_RANGE_PARAMETERS = 2 * 10**9
_EXPERT_PARAMETERS_IN_A_TASK = 2**29


def tasks_for_experts(model: Model, block: int) -> int:
    held = parameters(spec for spec in model.blocks.get(block, ()) if spec.expert is not None)
    return min(-(-held // _EXPERT_PARAMETERS_IN_A_TASK), model.experts)


def input_stride(model: Model) -> int:
    """Inputs are kept for every other block, and the block between is replayed.

    Where several tasks share a block's experts, each would read and replay all of them, so none is skipped.
    """
    return 1 if any(tasks_for_experts(model, block) > 1 for block in range(model.network.block_count)) else 2


def block_ranges(model: Model, stride: int) -> list[range]:
    """Each starts at a block whose inputs are kept."""
    blocks = model.network.block_count
    longest = _RANGE_PARAMETERS // max(parameters(model.blocks[block]) for block in range(blocks))
    strides = -(-blocks // stride)
    count = -(-strides // max(1, min(_RANGE_BLOCKS, longest) // stride))
    starts = [stride * (strides * index // count) for index in range(count)]
    return list(map(range, starts, [*starts[1:], blocks]))


def locality(subject: str, blocks: range) -> str:
    return f"{subject}, blocks {blocks.start}-{blocks.stop - 1}"


def tensors_of_range(model: Model, blocks: range | None) -> list[TensorSpec]:
    """None stands for the head."""
    if blocks is None:
        return model.around_head
    tables = [spec for spec in model.blocks[None] if spec.role == Role.EMBEDDING and blocks.start == 0]
    return [*tables, *model.around_blocks, *(spec for block in blocks for spec in model.blocks[block])]
