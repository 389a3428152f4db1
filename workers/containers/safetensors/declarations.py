"""compressed-tensors and ModelOpt: two ways to name NVFP4's parts, and to tell vLLM what is quantized."""

from collections.abc import Callable, Mapping
from typing import Any

from cluster.errors import InputError
from quantfleet_kernels.formats import ALL_FORMATS, TILE
from workers.containers.base import Activations, Cached, Slot, TensorType
from workers.containers.safetensors.container import Entries, Safetensors, is_quantized
from workers.containers.safetensors.folder import MODELOPT_FILE, json_file
from workers.model.by_name import vllm_module
from workers.model.specs import Role, module_of

Slots = Mapping[Slot, TensorType]


def _in_groups(size: int) -> dict[str, Any]:
    return {"strategy": "group", "group_size": size}


_NVFP4 = {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
# What compressed-tensors calls each type's packing, and what shares a scale. Any other is integers in groups.
_WEIGHTS: dict[str, tuple[str, dict[str, Any]]] = {
    "FP8": ("float-quantized", {"strategy": "channel"}),
    "FP8_BLOCK": ("float-quantized", {"strategy": "block", "block_structure": [TILE, TILE]}),
    "INT8": ("int-quantized", {"strategy": "channel"}),
    "MXFP4": ("mxfp4-pack-quantized", _in_groups(32) | {"scale_dtype": "torch.uint8"}),
    "NVFP4": ("nvfp4-pack-quantized", _NVFP4),
}
_INPUTS: dict[Activations, dict[str, Any]] = {
    "fp8": {"dynamic": True, "strategy": "token"},
    "fp8 groups": {"dynamic": True, **_in_groups(TILE)},
    "int8": {"dynamic": True, "strategy": "token"},
    "nvfp4": {"dynamic": "local", **_NVFP4},
}
_FP8_CACHE = {"dynamic": False, "num_bits": 8, "type": "float"}


def _scales_cache(slots: Slots) -> bool:
    return any(kind.scales_cache for kind in slots.values())


def _looked_up_as(module: str) -> str:
    """vLLM looks Granite's Mamba layers up under another name than it loads them by."""
    return module.replace(".mamba.", ".mixer.")


def _targets(slot: Slot) -> list[str]:
    """Where a checkpoint has names of its own for a block's modules, a runtime may go by the model's."""
    saved, held = module_of(slot.name), slot.spec.module
    is_respelled = saved.rpartition(f".{slot.spec.block}.")[2] != held.rpartition(f".{slot.spec.block}.")[2]
    return list(dict.fromkeys([saved, _looked_up_as(saved), held if is_respelled else saved]))


def _unquantized(slots: Slots) -> dict[str, Role]:
    """Every module with a matrix that was written unquantized, and a tied head, which was not written."""
    kept = {
        module_of(slot.name): slot.spec.role
        for slot, kind in slots.items()
        if not is_quantized(kind) and slot.name.endswith(".weight") and len(slot.shape) > 1
    }
    kept |= {_looked_up_as(module): role for module, role in kept.items()}
    has_head = any(slot.spec.role == Role.HEAD for slot in slots)
    return kept if has_head else kept | {"lm_head": Role.HEAD}


def _groups(slots: Slots, describe: Callable[[TensorType], dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """A group for each type. The commonest is for every Linear layer that no other names."""
    by_type: dict[TensorType, list[Slot]] = {}
    for slot, kind in slots.items():
        if is_quantized(kind):
            by_type.setdefault(TensorType(kind.type, activations=kind.activations), []).append(slot)
    groups = {}
    for number, (kind, own) in enumerate(sorted(by_type.items(), key=lambda pair: -len(pair[1]))):
        named = [name for slot in own if number or slot.spec.role == Role.HEAD for name in _targets(slot)]
        groups[f"group_{number}"] = {"targets": named if number else ["Linear", *named], **describe(kind)}
    return groups


class CompressedTensors(Safetensors):
    name: str = "compressed-tensors"

    def nvfp4_entries(self, rows: int, columns: int) -> Entries:
        return {
            "weight_packed": ("U8", (rows, columns // 2), "codes"),
            "weight_scale": ("F8_E4M3", (rows, columns // 16), "scales"),
            "weight_global_scale": ("F32", (1,), "divisor"),
        }

    def cache_scale_name(self, attention: str, of: Cached) -> str:
        return f"{attention}.{of[0]}_scale"

    def _group(self, kind: TensorType) -> dict[str, Any]:
        fmt = ALL_FORMATS[kind.type]
        layout, grouping = _WEIGHTS.get(fmt.name, ("pack-quantized", _in_groups(fmt.block_size)))
        number = {"num_bits": fmt.code_bits, "type": "int" if fmt.name.startswith("INT") else "float"}
        weights = {"dynamic": False, "symmetric": "ASYM" not in fmt.name, **number, **grouping}
        inputs = kind.activations and {"symmetric": True, **number, **_INPUTS[kind.activations]}
        return {"format": layout, "weights": weights, "input_activations": inputs, "output_activations": None}

    def declare(self, slots: Slots) -> tuple[dict[str, Any], dict[str, bytes]]:
        groups = _groups(slots, self._group)
        cache = _FP8_CACHE | {"strategy": "tensor", "symmetric": True}
        declared = {
            "quant_method": self.name,
            "quantization_status": "compressed",
            "format": groups["group_0"]["format"] if len(groups) == 1 else "mixed-precision",
            "ignore": list(_unquantized(slots)),
            "kv_cache_scheme": cache if _scales_cache(slots) else None,
            "config_groups": groups,
        }
        return declared, {}


class ModelOpt(Safetensors):
    name: str = "modelopt"

    def nvfp4_entries(self, rows: int, columns: int) -> Entries:
        return {
            "weight": ("U8", (rows, columns // 2), "codes"),
            "weight_scale": ("F8_E4M3", (rows, columns // 16), "scales"),
            "weight_scale_2": ("F32", (), "multiplier"),
        }

    def cache_scale_name(self, attention: str, of: Cached) -> str:
        return f"{attention}.{of[0]}_proj.{of[0]}_scale"

    def _excluded(self, slots: Slots) -> list[str]:
        """To ModelOpt a layer's experts are one module, and an entry matches any name that holds it."""
        quantized = {module_of(slot.name) for slot, kind in slots.items() if is_quantized(kind)}
        everything, excluded = "\n".join(quantized | set(map(vllm_module, quantized))), dict[str, None]()
        for module, role in _unquantized(slots).items():
            entry = vllm_module(module) if ".experts." in module else module
            if entry not in everything:
                excluded[entry] = None
            elif role == Role.MATRIX:  # vLLM would not quantize any other.
                raise InputError(
                    f"ModelOpt cannot leave {entry} unquantized, since a quantized module's name holds it. "
                    "Quantize it by a rule, or make NVFP4A16."
                )
        return list(excluded)

    def declare(self, slots: Slots) -> tuple[dict[str, Any], dict[str, bytes]]:
        weights = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": 16}
        algorithm, excluded = {"quant_algo": "W4A16_NVFP4", "group_size": 16}, self._excluded(slots)
        producer = {"producer": {"name": "quantfleet"}}
        declared = {"quant_method": self.name, **algorithm, "ignore": excluded, **producer}
        declared |= {"kv_cache_scheme": _FP8_CACHE} if _scales_cache(slots) else {}
        # For runtimes that do not read config.json's block.
        cache = {"kv_cache_quant_algo": "FP8" if _scales_cache(slots) else None}
        repeated = producer | {"quantization": algorithm | cache | {"exclude_modules": excluded}}
        groups = _groups(slots, lambda _: {"weights": weights})
        return declared | {"config_groups": groups}, {MODELOPT_FILE: json_file(repeated)}
