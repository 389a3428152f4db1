"""Where each matrix of a GGUF sits, as llama-quantize sees it."""

from functools import partial

from jobs.policy.mixes import DOWN, GATE, UP, VALUES, Place
from workers.containers.base import TensorMap
from workers.containers.gguf.container import stated_settings
from workers.containers.gguf.names import stem_of

_BLOCKS_OF_70B = {"deci": 80, "jais2": 68, "llama": 80, "olmo": 80, "qwen2": 80}


def _of_first_block(value: object) -> int:
    first = value[0] if isinstance(value, list) and value else value
    return first if isinstance(first, int) else 0


def places(tensor_map: TensorMap, is_calibrated: bool) -> dict[str, Place]:
    """By Slot.name, for the tensors in blocks."""
    architecture, settings = stated_settings(tensor_map.model)
    heads = _of_first_block(settings.get("attention.head_count"))
    keys = _of_first_block(settings.get("attention.head_count_kv", heads))
    experts = _of_first_block(settings.get("expert_count"))
    firsts = (stack[0] for stack in tensor_map.stacks.values())
    block_of = {slot.name: slot.spec.block for slot in firsts if slot.spec.block is not None}
    blocks = 1 + max(block_of.values(), default=0)
    is_65b = architecture == "llama" and heads == keys
    at = partial(
        Place,
        queries_per_key=keys and heads // keys,
        is_calibrated=is_calibrated,
        experts=experts,
        is_70b=_BLOCKS_OF_70B.get(architecture) == blocks and not is_65b,
    )
    found = {name: at(block, blocks, block) for name, block in block_of.items()}
    for stems in (VALUES, DOWN, GATE, UP):
        alike = [name for name in block_of if stem_of(name) in stems and name.endswith(".weight")]
        for number, name in enumerate(sorted(alike, key=lambda name: (block_of[name], name))):
            is_counted = stems == VALUES or experts < 2
            found[name] = at(
                number if is_counted else block_of[name], len(alike) if stems == VALUES else blocks, number
            )
    return found
