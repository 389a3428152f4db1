"""compressed-tensors and ModelOpt: two ways to name NVFP4's parts, and to tell vLLM what is quantized."""

from collections.abc import Callable, Mapping
from typing import Any

from cluster.errors import InputError
from quantfleet_kernels.formats import ALL_FORMATS
from workers.containers.base import Slot, TensorType
from workers.containers.safetensors.container import Entries, Safetensors, is_quantized
from workers.containers.safetensors.folder import MODELOPT_FILE, json_file
from workers.model.by_name import vllm_module
from workers.model.specs import Role, module_of

Slots = Mapping[Slot, TensorType]


def _unquantized(slots: Slots) -> dict[str, Role]:
    """Every module with a matrix that was written unquantized, and a tied head, which was not written."""
    kept = {
        module_of(slot.name): slot.spec.role
        for slot, kind in slots.items()
        if not is_quantized(kind) and slot.name.endswith(".weight") and len(slot.shape) > 1
    }
    # vLLM looks Granite's Mamba layers up under another name than it loads them by.
    kept |= {module.replace(".mamba.", ".mixer."): role for module, role in kept.items()}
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
        named = [module_of(slot.name) for slot in own if number or slot.spec.role == Role.HEAD]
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

    def _group(self, kind: TensorType) -> dict[str, Any]:
        weights: dict[str, Any] = {"dynamic": False, "symmetric": "ASYM" not in kind.type}
        if kind.type == "FP8":
            weights |= {"num_bits": 8, "type": "float", "strategy": "channel"}
            layout, inputs = "float-quantized", weights | {"strategy": "token", "dynamic": True}
        elif kind.type == "NVFP4":
            weights |= {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
            weights["scale_dtype"] = "torch.float8_e4m3fn"
            layout, inputs = "nvfp4-pack-quantized", weights | {"dynamic": "local"}
        else:
            size = ALL_FORMATS[kind.type].block_size
            weights |= {"num_bits": 4, "type": "int", "strategy": "group", "group_size": size}
            layout, inputs = "pack-quantized", {}
        rounding = {"input_activations": inputs if kind.activations else None, "output_activations": None}
        return {"format": layout, "weights": weights, **rounding}

    def declare(self, slots: Slots) -> tuple[dict[str, Any], dict[str, bytes]]:
        groups = _groups(slots, self._group)
        declared = {
            "quant_method": self.name,
            "quantization_status": "compressed",
            "format": groups["group_0"]["format"] if len(groups) == 1 else "mixed-precision",
            "ignore": list(_unquantized(slots)),
            "kv_cache_scheme": None,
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
        # For runtimes that do not read config.json's block.
        repeated = producer | {
            "quantization": algorithm | {"kv_cache_quant_algo": None, "exclude_modules": excluded}
        }
        groups = _groups(slots, lambda _: {"weights": weights})
        return declared | {"config_groups": groups}, {MODELOPT_FILE: json_file(repeated)}
