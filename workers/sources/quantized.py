"""Recognises an already quantized source, and gathers the tensors that stand for each of its matrices."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from cluster.errors import InputError
from workers.containers.safetensors.packed import INPUT_PARTS, WEIGHT_PARTS, unpacked_shape
from workers.model.stacks import FUSED_IN_VLLM, expert_name, is_stack, unstack
from workers.tensors import FLOAT_TYPES, TensorEntry, can_decode

_UNUSED_SCALE = "a scale for activations of the quantized source"
_OTHER_PACKINGS = (".qweight", ".qzeros", ".g_idx", ".weight_g_idx", ".SCB", ".absmax", "_blocks")


@dataclass
class Unpacking:
    entries: dict[str, TensorEntry]  # Each quantized matrix as if it were one tensor.
    parts: dict[str, dict[str, TensorEntry]] = field(default_factory=dict)  # What Dequantize needs for it.
    dropped: dict[str, str] = field(default_factory=dict)


def _refuse(model: str, sign: str, *, can_be_decoded: bool) -> InputError:
    advice = "since quantfleet cannot decode this kind"
    if can_be_decoded:
        advice = "or pass --allow-requantize and accept the errors of both roundings"
    return InputError(
        f"{model} is already quantized ({sign}). Give the model that it was made from, {advice}."
    )


def unpack_gguf(entries: Mapping[str, TensorEntry], model: str, allowed: bool) -> Unpacking:
    found = Unpacking(dict(entries))
    for name, entry in entries.items():
        if entry.type in FLOAT_TYPES:
            continue
        may_be_kept = entry.type == "MXFP4" and "_exps." in name
        if not ((allowed or may_be_kept) and can_decode(entry.type)):
            raise _refuse(model, f"{name} is {entry.type}", can_be_decoded=can_decode(entry.type))
        stem = name.partition("[")[0].removesuffix(".weight")
        found.parts[name] = {key: entries[key] for key in (name, f"{stem}.scale") if key in entries}
        found.entries.pop(f"{stem}.scale", None)
        if found.entries.pop(f"{stem}.input_scale", None):
            found.dropped[f"{stem}.input_scale"] = _UNUSED_SCALE
    return found


def _is_decodable(declared: Any) -> bool:
    if not isinstance(declared, dict) or declared.get("transform_config") or declared.get("sparsity_config"):
        return False
    if declared.get("quant_method") != "compressed-tensors":
        has_usual_blocks = declared.get("weight_block_size") in (None, [128, 128])
        return has_usual_blocks and str(declared.get("quant_method")).startswith(("modelopt", "fp8"))
    try:
        schemes = [group["weights"] for group in declared["config_groups"].values()]
        kinds = {(scheme["type"], scheme["num_bits"]) for scheme in schemes}
    except (KeyError, TypeError, AttributeError):
        return False
    has_usual_blocks = all(
        scheme.get("block_structure") in (None, [128, 128], "128x128") for scheme in schemes
    )
    return has_usual_blocks and kinds <= {("int", 4), ("float", 4), ("float", 8)}


def _unpack_mxfp4(entries: Mapping[str, TensorEntry], model: str) -> Unpacking:
    """gpt-oss's stacks of experts, as if they were floats of [experts, inputs, outputs]."""
    found = Unpacking(dict(entries))
    for stack in (name.removesuffix("_blocks") for name in entries if name.endswith("_proj_blocks")):
        blocks, scales = found.entries.pop(f"{stack}_blocks"), found.entries.pop(f"{stack}_scales", None)
        fits = scales and blocks.type == scales.type == "U8" and blocks.shape == (*scales.shape, 16)
        if not (scales and fits and len(scales.shape) == 3 and is_stack(blocks)):
            raise InputError(
                f"{blocks.name} of {model} lacks its scales, or does not fit them. Copy the model again."
            )
        experts, rows, groups = scales.shape
        shape = experts, 32 * groups, rows
        found.entries[stack] = TensorEntry(name=stack, type="MXFP4", shape=shape, offset=0, size=blocks.size)
        part = FUSED_IN_VLLM.get(f"{stack.rpartition('.')[2]}.weight", "")
        for number, pair in enumerate(zip(unstack(blocks), unstack(scales), strict=True)):
            found.parts[expert_name(stack, number, part)] = dict(zip(("blocks", "scales"), pair, strict=True))
    return found


def unpack_safetensors(
    entries: Mapping[str, TensorEntry], declared: Any, model: str, allowed: bool
) -> Unpacking:
    """`declared` is the config's quantization_config."""
    if isinstance(declared, dict) and declared.get("quant_method") == "mxfp4":
        return _unpack_mxfp4(entries, model)
    found = Unpacking(dict(entries))
    foreign = next((name for name in entries if name.endswith((*_OTHER_PACKINGS, ".pre_quant_scale"))), None)
    scales = (name for name in entries if name.endswith((".weight_scale", ".weight_scale_inv")))
    modules = [name.rpartition(".")[0] for name in scales]
    known = {f"{module}.{part}" for module in modules for part in WEIGHT_PARTS}
    codes = (name for name, e in entries.items() if e.type.startswith(("F8", "U8")) and len(e.shape) > 1)
    # Older families save their causal mask as bytes, and call it a bias.
    foreign = foreign or next((n for n in codes if n not in known and not n.endswith(".bias")), None)
    if not (declared or foreign or modules):
        return found
    parts = {
        m: {part: entries[f"{m}.{part}"] for part in WEIGHT_PARTS if f"{m}.{part}" in entries}
        for m in modules
    }
    shapes = {module: unpacked_shape(own) for module, own in parts.items()}
    can_be_decoded = not foreign and _is_decodable(declared) and all(shapes.values())
    if not (allowed and can_be_decoded):
        sign = "its config says so" if declared else f"it has {foreign or modules[0] + '.weight_scale'}"
        raise _refuse(model, sign, can_be_decoded=can_be_decoded)
    for module, own in parts.items():
        for entry in own.values():
            del found.entries[entry.name]
        name = f"{module}.weight"
        found.entries[name] = TensorEntry(name=name, type="F32", shape=shapes[module], offset=0, size=0)
        found.parts[name] = own
    for name in entries:
        if name.rpartition(".")[2] in (*INPUT_PARTS, "activation_scale", "k_scale", "v_scale"):
            found.dropped[found.entries.pop(name).name] = _UNUSED_SCALE
    return found
