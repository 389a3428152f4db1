"""The safetensors variants as data: the tensors that stand for a matrix, and the config that says so."""

from dataclasses import dataclass
from typing import Any, Literal

from quantfleet_kernels.formats import Format
from workers.tensors import TensorInfo

Field = Literal["codes", "scales", "zero points", "shape", "multiplier", "divisor", "input divisor"]
Activations = Literal["fp8", "nvfp4"]
COMPRESSED_TENSORS, MODELOPT = "compressed-tensors", "modelopt"
DEFAULT_GROUP_SIZE = 128


@dataclass(frozen=True)
class Scheme:
    container: str
    weights: Literal["INT4", "INT4_ASYM", "NVFP4", "FP8"]
    method: str  # The default, which measured best.
    activations: Activations | None = None

    @property
    def has_groups(self) -> bool:
        return self.weights.startswith("INT4")

    def format_name(self, group_size: int) -> str:
        return f"{self.weights}_G{group_size}" if self.has_groups else self.weights

    def tensors(
        self, module: str, shape: tuple[int, ...], fmt: Format, dtype: str
    ) -> dict[TensorInfo, Field]:
        """What a quantized module holds. `dtype` is the model's."""
        rows, columns = shape
        held: list[tuple[str, str, tuple[int, ...], Field]]
        if self.weights == "FP8":
            held = [("weight", "F8_E4M3", shape, "codes"), ("weight_scale", dtype, (rows, 1), "scales")]
        elif self.weights == "NVFP4":
            is_modelopt = self.container == MODELOPT
            held = [
                ("weight" if is_modelopt else "weight_packed", "U8", (rows, columns // 2), "codes"),
                ("weight_scale", "F8_E4M3", (rows, columns // 16), "scales"),
                ("weight_scale_2", "F32", (), "multiplier")
                if is_modelopt
                else ("weight_global_scale", "F32", (1,), "divisor"),
            ]
            held += [("input_global_scale", "F32", (1,), "input divisor")] if self.activations else []
        else:
            groups = columns // fmt.block_size
            held = [
                ("weight_packed", "I32", (rows, columns // 8), "codes"),
                ("weight_scale", dtype, (rows, groups), "scales"),
                ("weight_shape", "I64", (2,), "shape"),
            ]
            if self.weights == "INT4_ASYM":
                held.append(("weight_zero_point", "I32", (-(-rows // 8), groups), "zero points"))
        return {(f"{module}.{name}", kind, size): field for name, kind, size, field in held}

    def _compressed_tensors(self, group_size: int) -> tuple[str, dict[str, Any], dict[str, Any] | None]:
        common = {"dynamic": False, "symmetric": self.weights != "INT4_ASYM"}
        if self.has_groups:
            weights = common | {"num_bits": 4, "type": "int", "strategy": "group", "group_size": group_size}
            return "pack-quantized", weights, None
        if self.weights == "FP8":
            weights = common | {"num_bits": 8, "type": "float", "strategy": "channel"}
            return "float-quantized", weights, weights | {"strategy": "token", "dynamic": True}
        weights = common | {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
        weights["scale_dtype"] = "torch.float8_e4m3fn"
        return "nvfp4-pack-quantized", weights, weights | {"dynamic": "local"} if self.activations else None

    def declaration(self, group_size: int, targets: list[str], ignore: list[str]) -> dict[str, Any]:
        """The `quantization_config` of config.json."""
        if self.container == MODELOPT:
            weights = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": 16}
            return {
                "quant_method": MODELOPT,
                "quant_algo": "W4A16_NVFP4",
                "group_size": 16,
                "ignore": ignore,
                "producer": {"name": "quantfleet"},
                "config_groups": {"group_0": {"targets": targets, "weights": weights}},
            }
        layout, weights, inputs = self._compressed_tensors(group_size)
        group = {"targets": targets, "format": layout, "weights": weights, "input_activations": inputs}
        return {
            "quant_method": COMPRESSED_TENSORS,
            "quantization_status": "compressed",
            "format": layout,
            "ignore": ignore,
            "kv_cache_scheme": None,
            "config_groups": {"group_0": group | {"output_activations": None}},
        }


def modelopt_side_file(declaration: dict[str, Any]) -> dict[str, Any]:
    """hf_quant_config.json, for runtimes that do not read config.json's block."""
    settings = {key: declaration[key] for key in ("quant_algo", "group_size")}
    settings |= {"kv_cache_quant_algo": None, "exclude_modules": declaration["ignore"]}
    return {"producer": declaration["producer"], "quantization": settings}


SCHEMES = {
    "W4A16": Scheme(COMPRESSED_TENSORS, "INT4", "awq+gptq"),
    "W4A16_ASYM": Scheme(COMPRESSED_TENSORS, "INT4_ASYM", "awq+gptq"),
    "NVFP4A16": Scheme(COMPRESSED_TENSORS, "NVFP4", "awq+gptq"),
    "NVFP4A4": Scheme(COMPRESSED_TENSORS, "NVFP4", "awq+gptq", "nvfp4"),
    "FP8_DYNAMIC": Scheme(COMPRESSED_TENSORS, "FP8", "rtn", "fp8"),
    "W4A16_NVFP4": Scheme(MODELOPT, "NVFP4", "awq+gptq"),
}
