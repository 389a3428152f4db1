"""What each kind of task asks of a node, from the shapes it works on."""

import math
import re
from dataclasses import replace

from cluster.embedded import memory_per_gpu
from cluster.graph import Needs
from cluster.packs import PACK_BYTES
from workers.model.model import Model
from workers.model.specs import TensorSpec, input_groups, parameters
from workers.tensors import PIECE_ELEMENTS, stored_bytes

_MIB = 2**20
_PLAIN_PROCESS = 300 * _MIB
_TORCH_PROCESS = 700 * _MIB
_CUDA_CONTEXT = 1024 * _MIB
_PIECE = 4 * PIECE_ELEMENTS
_CACHED = re.compile(r"attn_(k|v|qkv|kv_a_mqa)\.weight$")  # llama.cpp keeps their outputs for each token.

SMALL = Needs(memory=_PLAIN_PROCESS)
COPYING = Needs(memory=_PLAIN_PROCESS + 24 * _PIECE, disk=2 * PACK_BYTES)
TOKENIZING = Needs(memory=_PLAIN_PROCESS + 1024 * _MIB)


def _computing(working: int, staged: int, device: str) -> Needs:
    """`staged` is what passes through the host's memory on its way to a GPU."""
    if device == "cpu":
        return Needs(memory=_TORCH_PROCESS + working)
    # CPUs only read and check the next weights. Asking for more would leave shares of the GPU unused.
    cpus = min(4, 2 + working // 2**33)
    return Needs(
        memory=2 * _TORCH_PROCESS + 16 * _PIECE + staged, cpus=cpus, gpu_memory=_CUDA_CONTEXT + working
    )


def forward_pass(model: Model, blocks: range, windows: int, width: int, device: str) -> Needs:
    specs = [spec for block in blocks for spec in model.blocks[block]]
    held = 2 * max(parameters(model.blocks[block]) for block in blocks) + parameters(model.around_blocks)
    widest = max(max(spec.shape, default=1) for spec in specs)
    states = 4 * windows * width * model.description.state_width
    # One block at work and the next being read; states in, out and being stored.
    working = 4 * held + 4 * states + 4 * 4 * width * widest
    return _computing(working, 4 * max(parameters([spec]) for spec in specs) * 2 + 2 * states, device)


def scoring(model: Model, windows: int, width: int, device: str) -> Needs:
    return _computing(20 * _PIECE + 8 * windows * width * model.description.state_width, 8 * _PIECE, device)


def writing_text(model: Model, windows: int, width: int, device: str) -> Needs:
    keys_and_values = 2 * windows * width * model.description.state_width // model.queries_per_key
    elements = model.parameters + keys_and_values * model.network.block_count
    way_out = (
        "The model must fit one node to write its own text: pass --calibration and --eval-text files. "
        "With --eval-tokens 0, a variant that is made without data needs neither."
    )
    staged = 4 * parameters(model.around_head)
    needs = _computing((4 if device == "cpu" else 2) * elements, staged, device)
    return replace(needs, way_out=way_out, spans_gpus=True)


def decoding(*specs: TensorSpec) -> Needs:
    """A block's matrix may be held whole, a few times over."""
    largest = max((parameters([spec]) for spec in specs if spec.block is not None), default=0)
    return Needs(memory=COPYING.memory + 3 * 4 * largest, cpus=min(8, 1 + parameters(specs) // (2 * 10**9)))


def estimating_costs(specs: list[TensorSpec], tokens: int, device: str) -> Needs:
    """The block's weights, and each matrix's inputs and output gradients. A token meets few experts."""
    seen = sum(sum(spec.shape) for spec in specs if spec.block is not None and (spec.expert or 0) < 8)
    held = 4 * parameters(spec for spec in specs if spec.block is not None)
    return _computing(held + 5 * tokens * seen + 32 * _PIECE, 16 * _PIECE, device)


def running_llama_cpp(size: int) -> Needs:
    """It maps the file, so a node with less memory than that is only slower."""
    return Needs(memory=_TORCH_PROCESS + min(size, 4096 * _MIB), cpus=min(16, 1 + size // 10**9), disk=size)


def with_a_tower(needs: Needs) -> Needs:
    """A picture is thousands of patches, which llama.cpp takes through the tower at once."""
    size = 2048 * _MIB
    return replace(needs, memory=needs.memory + size, cpus=max(needs.cpus, 8), disk=needs.disk + size)


def passing_in_llama_cpp(model: Model, size: int, vocabulary: int, width: int, saved: int) -> Needs:
    """It holds a batch's logits a few times over. `saved` is what they take on disk, if they are scored."""
    running = running_llama_cpp(size)
    entries = (entry for file in model.source.weights for entry in file.tensors)
    keys_and_values = 2 * width * sum(entry.shape[0] for entry in entries if _CACHED.search(entry.name))
    # llama-perplexity gathers a whole window's logits, in 32 bits and in 16.
    logits = vocabulary * (3 * 4 * 512 + (6 * max(width - 512, 0) if saved else 0))
    return replace(running, memory=running.memory + keys_and_values + logits, disk=size + saved)


def merging_imatrices(model: Model) -> Needs:
    columns = sum(spec.shape[-1] for spec in model.tensors if spec.shape)
    return Needs(memory=_PLAIN_PROCESS + 32 * columns)


def converting(model: Model) -> Needs:
    """The script holds a few copies of a tensor, or of a block's experts, in float32."""
    largest = max(parameters(specs) for specs in model.blocks.values())
    given, made = (
        sum(file.size for file in model.source.weights),
        stored_bytes(model.dtype, (model.parameters,)),
    )
    return Needs(memory=2 * _TORCH_PROCESS + 8 * largest, disk=given + made + COPYING.disk)


def loading_in_vllm(size: int) -> Needs:
    return Needs(
        memory=4 * _TORCH_PROCESS + 2 * size,
        disk=size,
        way_out="Add a larger node, or skip the `runtime` gate.",
    )


def serving_in_vllm(size: int, device: str) -> Needs:
    """vLLM takes whole GPUs, and shares a model out over a power of two of them."""
    if device == "cpu":
        return replace(loading_in_vllm(size), cpus=64)
    each = memory_per_gpu()
    count = 2 ** max(0, math.ceil(math.log2((size / 0.9 + 3 * 2**30) / each)))
    way_out = "Add a larger node, set vllm.serve_source to false, or skip the `runtime` gate."
    return Needs(
        memory=8 * _TORCH_PROCESS * count,
        cpus=4 * count,
        gpu_memory=count * each,
        disk=size,
        way_out=way_out,
        spans_gpus=True,
    )


def encoding(specs: list[TensorSpec], device: str, replayed: list[TensorSpec] | None, variants: int) -> Needs:
    """`replayed` are the weights that rebuild the Hessians, if there is error feedback."""
    # A block's matrix may be transformed, and is then held whole, twice. Others stream by pieces.
    staged = max(2 * 4 * parameters([spec]) if spec.block is not None else 0 for spec in specs) + 6 * _PIECE
    packs = min(2 * parameters(specs), 4 * PACK_BYTES) * variants  # Those being filled and sent.
    if device == "cpu" and replayed is None:
        return Needs(_PLAIN_PROCESS + staged, cpus=min(4, 1 + parameters(specs) // (200 * 10**6)), disk=packs)
    working = staged if device == "cpu" else 96 * _PIECE
    if replayed is not None:
        whole = 2 * 4 * max(parameters([spec]) * (spec.block is not None) for spec in specs)  # Rows in bands.
        hessians = [4 * group[0].shape[-1] ** 2 for group in input_groups(specs) or [specs] if group[0].shape]
        held = 4 * parameters(spec for spec in replayed if spec.block is not None)
        # All the Hessians beside the blocks' weights; then the largest beside two of its factors.
        working += sum(hessians) + max(held, 2 * max(hessians, default=0), whole)
    return replace(_computing(working, staged + (0 if device == "cpu" else 32 * _PIECE), device), disk=packs)


def encoding_in_order(specs: list[TensorSpec], device: str, replayed: list[TensorSpec]) -> Needs:
    """It holds the block twice, and beside the Hessian, the drift's products and a factor for them."""
    twice = encoding(specs, device, 2 * replayed, 1)
    more = 3 * 4 * max(spec.shape[-1] for spec in specs) ** 2 + 4 * 4 * max(parameters([s]) for s in specs)
    if device == "cpu":
        return replace(twice, memory=twice.memory + more)
    return replace(twice, gpu_memory=twice.gpu_memory + more)
