"""What a tensor's name and shape tell, for models and parts of models that transformers does not run."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from workers.model.specs import IN_BLOCKS, Part, Role, TensorSpec, module_of
from workers.tensors import TensorEntry

# From a multimodal checkpoint's names to those of its language model alone.
FLAT_PREFIXES = {
    "model.language_model.": "model.",
    "model.text_model.": "model.",
    "language_model.model.": "model.",
    "language_model.lm_head.": "lm_head.",
}
_PARTS = {
    Part.TOWER: r"(^|[._])(vision|visual|audio|speech|image|video|vit|projector|merger|connector)[._]",
    Part.PREDICTION: r"(^|\.)(mtp|nextn)[._]",
    Part.LINEAR_ATTENTION: r"\.(linear_attn|mamba|ssm|gated_delta\w*)\.|\.(in|x|dt)_proj\.",
    Part.INDEXER: r"\.indexer\.",
}
_ROLES = {
    Role.ROUTER: r"\.(gate|shared_expert_gate)\.weight$|router",
    Role.HEAD: r"(^|\.)(lm_head|embed_out)\.weight$|^output\.weight$",
    Role.EMBEDDING: r"(embed\w*|wte|wpe)\.weight$",
}
# Modules that vLLM joins into one matrix.
_FUSIONS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
}
_FUSED_INTO = {member: fused for fused, members in _FUSIONS.items() for member in members}
_ENDS_IN_GGUF = {
    "token_embd.weight": Role.EMBEDDING,
    "per_layer_token_embd.weight": Role.EMBEDDING,
    "output.weight": Role.HEAD,
}
_NEVER_QUANTIZED_IN_GGUF = (
    r"_norm\.weight$|conv(?!\.(in|out)_proj)|altup|laurel|position_embd|token_types|attn_rel_b"
    r"|time_mix_(first|lerp\w*|decay\w*|[wvag]\d)\.|(?<!weight)$"
    r"|engram_gate|ffn_router_|hc_|indexer\.(proj|[kq]_proj)|_clip\.|_res_query|mudd_|attn_ve_gate"
)


def is_tower(name: str) -> bool:
    return bool(re.search(_PARTS[Part.TOWER], name))


def renamed(name: str, prefixes: dict[str, str]) -> str:
    """The first prefix that fits is replaced."""
    old = next((old for old in prefixes if name.startswith(old)), None)
    return name if old is None else prefixes[old] + name.removeprefix(old)


def unnested(name: str) -> str:
    """Some trainers add the language model's prefix again at each save, and to the tower too."""
    if not name.startswith("model.language_model."):
        return name
    rest = re.sub(r"^((model\.)?language_model\.)+", "", name)
    return f"model.{rest}" if rest.startswith("visual.") else f"model.language_model.{rest}"


def _fused(module: str) -> str:
    parent, dot, last = module.rpartition(".")
    return parent + dot + _FUSED_INTO.get(last, last)


def vllm_module(module: str) -> str:
    """The module as vLLM holds it. All that share one must share a scheme."""
    found = re.match(r"(.*\.experts)\.\d+\.", module)
    return found[1] if found else _fused(module)


def _number_after(pattern: str, name: str) -> int | None:
    found = re.search(pattern + r"\.(\d{1,6})\.", name)
    return int(found[1]) if found else None


def role_from_name(name: str, shape: tuple[int, ...]) -> Role:
    if len(shape) == 2 and name.endswith(".weight") and all(shape):
        return next((role for role, pattern in _ROLES.items() if re.search(pattern, name)), Role.MATRIX)
    return Role.VECTOR


def spec_from_name(entry: TensorEntry) -> TensorSpec:
    """For a safetensors checkpoint. The name is kept whole."""
    name, role = entry.name, role_from_name(entry.name, entry.shape)
    part = next((part for part, pattern in _PARTS.items() if re.search(pattern, name)), None)
    block = _number_after("", name) if part in IN_BLOCKS else None
    if role == Role.MATRIX and block is None:
        part = part or Part.OUTSIDE
    module, expert = module_of(name), _number_after("experts", name)
    return TensorSpec(name, role, entry.shape, module, _fused(module), block, expert, part)


def specs_from_names(entries: Iterable[TensorEntry]) -> list[TensorSpec]:
    """The language model is the stack of numbered blocks with the most weights."""
    specs, weights = [spec_from_name(entry) for entry in entries], Counter[str]()
    stack_of = {spec.name: re.split(r"\.\d+\.", spec.name)[0] for spec in specs if spec.block is not None}
    for spec in (spec for spec in specs if spec.name in stack_of):
        weights[stack_of[spec.name]] += math.prod(spec.shape)
    main = max(weights, key=weights.__getitem__, default="")
    return [
        spec if stack_of.get(spec.name, main) == main else replace(spec, block=None, part=Part.OUTSIDE)
        for spec in specs
    ]


def spec_from_gguf_name(entry: TensorEntry) -> TensorSpec:
    stacked = re.fullmatch(r"(.*)\[(\d+)\]", entry.name)
    name, expert = (stacked[1], int(stacked[2])) if stacked else (entry.name, None)
    role = _ENDS_IN_GGUF.get(name, Role.MATRIX)
    if "ffn_gate_inp" in name:
        role = Role.ROUTER
    elif len(entry.shape) != 2 or re.search(_NEVER_QUANTIZED_IN_GGUF, name):
        role = Role.VECTOR
    return TensorSpec(
        entry.name, role, entry.shape, entry.name, entry.name, _number_after("^blk", name), expert
    )
