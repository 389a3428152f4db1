"""Lays a variant out as a folder that vLLM opens. Subclasses say how its quantized matrices are declared."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, get_args

import numpy as np

from cluster.errors import InputError
from cluster.outputs import Context
from quantfleet_kernels.formats import ALL_FORMATS, TILE
from workers.containers.base import (
    Cached,
    Container,
    Field,
    Filling,
    Layout,
    Naming,
    Slot,
    TensorMap,
    TensorType,
)
from workers.containers.safetensors.folder import carried_files, entry_size, index_file, json_file, shard
from workers.containers.safetensors.header import read_safetensors_header
from workers.containers.safetensors.packed import packed_parts, unpack
from workers.containers.safetensors.text_only import PROCESSOR_FILES, declares_towers, text_only_config
from workers.model.by_name import FLAT_PREFIXES, renamed, unnested
from workers.model.model import Model
from workers.model.specs import Part, module_of
from workers.tensors import ELEMENT_BYTES, ReadRange, StoredTensor, TensorEntry, into_parts, piece_rows

if TYPE_CHECKING:
    import torch

# By what follows a module's name: a type, a shape, and what fills it.
Entries = dict[str, tuple[str, tuple[int, ...], Field | tuple[float, ...]]]


def is_quantized(kind: TensorType) -> bool:
    return kind.type not in ELEMENT_BYTES


def has_no_shape(name: str) -> bool:
    """vLLM fails on a `weight_shape` for gpt-oss's fused experts. Readers then take codes for four bits."""
    return name.endswith("_weight")


def _config(model: Model, parts: set[Part | None]) -> dict[str, Any]:
    config = dict(model.config) if Part.TOWER in parts else text_only_config(model.config)
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = dict(config["text_config"])
    for settings in (config, config.get("text_config") or {}):
        settings.pop("quantization_config", None)
        if settings.get("mtp_num_hidden_layers") and Part.PREDICTION not in parts:
            settings["mtp_num_hidden_layers"] = 0
    return config


class Safetensors(Container):
    runtime = "vLLM"
    decoder = "a reader that shares no code with the writer"
    recipe_keys = ("vllm", "group_size", "kv_cache")

    @abstractmethod
    def nvfp4_entries(self, rows: int, columns: int) -> Entries: ...

    @abstractmethod
    def cache_scale_name(self, attention: str, of: Cached) -> str: ...

    @abstractmethod
    def declare(self, slots: Mapping[Slot, TensorType]) -> tuple[dict[str, Any], dict[str, bytes]]:
        """The `quantization_config` of config.json, and any files that repeat it."""

    def map_tensors(self, model: Model, *, text_only: bool) -> TensorMap:
        """Names must agree with the class that the config declares."""
        if model.header:
            raise InputError("Safetensors need a config and tokenizer, which a GGUF lacks. Give the folder.")
        if model.can_run and model.description.has_transposed_layers:
            raise InputError(
                f"{model.source.id} has transposed matrices, which vLLM cannot load quantized. Make a GGUF."
            )
        everything = [*model.tensors, *model.checkpoint.others]
        towers = [spec.name for spec in everything if spec.part == Part.TOWER]
        is_declared = declares_towers(model.config)
        keeps_towers = bool(towers) and not text_only and (is_declared or not model.can_run)
        warnings = []
        if not text_only and not keeps_towers and (towers or is_declared):
            lack = "its config declares no tower" if towers else "it has a multimodal config and no tower"
            warnings.append(f"The safetensors are text-only, because {lack}.")
        if keeps_towers and not model.side_files.keys() & set(PROCESSOR_FILES):
            warnings.append("The model has a tower and no processor files. Attach them, or pass --text-only.")
        is_flat = not keeps_towers and (model.can_run or text_only or is_declared)
        # Where only the language model could be built, its spellings do not suit a class with towers.
        is_partly_built = keeps_towers and model.can_run and not model.description.has_towers
        spellings = {} if is_partly_built else model.checkpoint.spellings
        slots: dict[str, Slot] = {}
        for spec in (spec for spec in everything if keeps_towers or spec.part != Part.TOWER):
            name = unnested(spellings.get(saved := model.source_name(spec), saved))
            slot = Slot(spec, renamed(name, FLAT_PREFIXES) if is_flat else name)
            if (other := slots.setdefault(slot.name, slot)) is not slot:
                raise InputError(
                    f"{spec.name} and {other.spec.name} would both be {slot.name}. Use --drop-tensors."
                )
        dropped = {} if keeps_towers else dict.fromkeys(towers, "left out of text-only variants")
        return TensorMap(model, {slot.spec.name: slot for slot in slots.values()}, dropped, warnings)

    def _parts(self, kind: TensorType, rows: int, columns: int, dtype: str) -> Entries:
        fmt = ALL_FORMATS[kind.type]
        groups = columns // fmt.block_size
        if fmt.row_scale:
            scales = (-(-rows // TILE), -(-columns // TILE)) if fmt.row_scale.in_tiles else (rows, 1)
            return {
                "weight": ("F8_E4M3" if fmt.is_fp8 else "I8", (rows, columns), "codes"),
                "weight_scale": (dtype, scales, "scales"),
            }
        if kind.type == "NVFP4":
            inputs: Entries = (
                {"input_global_scale": ("F32", (1,), "input divisor")} if kind.activations else {}
            )
            return self.nvfp4_entries(rows, columns) | inputs
        if kind.type == "MXFP4":
            return {
                "weight_packed": ("U8", (rows, columns // 2), "codes"),
                "weight_scale": ("U8", (rows, groups), "scales"),
            }
        entries: Entries = {
            "weight_packed": ("I32", (rows, columns * fmt.code_bits // 32), "codes"),
            "weight_scale": (dtype, (rows, groups), "scales"),
            "weight_shape": ("I64", (2,), (rows, columns)),
        }
        if "ASYM" in kind.type:
            entries["weight_zero_point"] = ("I32", (-(-rows // 8), groups), "zero points")
        return entries

    def entries(self, slot: Slot, kind: TensorType, dtype: str) -> Entries:
        """What stands for a tensor, by whole names. `dtype` is the model's."""
        entries: Entries = {slot.name: (kind.type, slot.shape, "rows")}
        if is_quantized(kind):
            parts = self._parts(kind, slot.shape[0], slot.shape[1], dtype)
            entries = {slot.name.removesuffix("weight") + part: entry for part, entry in parts.items()}
            if has_no_shape(slot.name):
                entries.pop(f"{slot.name}_shape", None)
        for of in get_args(Cached) if kind.scales_cache else ():
            entries[self.cache_scale_name(module_of(module_of(slot.name)), of)] = "F32", (1,), of
        return entries

    def lay_out(self, tensor_map: TensorMap, types: Mapping[str, TensorType], naming: Naming) -> Layout:
        model, slots = tensor_map.model, {slot: types[slot.name] for slot in tensor_map.slots.values()}
        groups, contents = {}, {}
        for slot, kind in slots.items():
            entries = self.entries(slot, kind, model.dtype)
            groups[slot.name] = [(name, stored, shape) for name, (stored, shape, _) in entries.items()]
            for name, (*_, filled) in entries.items():
                contents[name] = filled if isinstance(filled, tuple) else Filling(filled, slot.name)
        shards = into_parts(groups.values(), entry_size, naming.split_size)
        numbers = [f"-{n:05}-of-{len(shards):05}" for n in range(1, len(shards) + 1)] if shards[1:] else [""]
        files = [
            shard(f"model{number}.safetensors", each) for number, each in zip(numbers, shards, strict=True)
        ]
        parts = {slot.spec.part for slot in slots}
        config = _config(model, parts)
        beside = carried_files(model.side_files, with_processor=Part.TOWER in parts) | index_file(files)
        if any(map(is_quantized, slots.values())):
            config["quantization_config"], repeated = self.declare(slots)
            beside |= repeated
        sizes = {name: sum(map(entry_size, group)) for name, group in groups.items()}
        return Layout(files, contents, sizes, side_files={"config.json": json_file(config)} | beside)

    def scales_type(self, model: Model) -> str:
        return model.dtype

    def read_header(self, read: ReadRange, size: int, where: str) -> list[TensorEntry]:
        return read_safetensors_header(read, size, where)

    def decode(self, tensors: Mapping[str, StoredTensor], key: str, context: Context) -> Iterator[np.ndarray]:
        if not (parts := packed_parts(tensors, key)):
            return tensors[key].read_pieces(context)
        matrix = unpack(parts, context)
        return (rows.numpy() for rows in matrix.split(piece_rows(matrix.shape)))

    def decode_on(
        self, device: "torch.device", tensors: Mapping[str, StoredTensor], key: str, context: Context
    ) -> Iterator["torch.Tensor"]:
        if not (parts := packed_parts(tensors, key)):
            return tensors[key].pieces_on(device, context)
        matrix = unpack(parts, context, device)
        return iter(matrix.split(piece_rows(matrix.shape)))

    def input_scale(self, tensors: Mapping[str, StoredTensor], key: str, context: Context) -> float:
        divisor = tensors.get(key.removesuffix("weight") + "input_global_scale")
        return 1 / divisor.read(context).item() if divisor else 1.0

    def cache_scale(
        self, tensors: Mapping[str, StoredTensor], key: str, of: Cached, context: Context
    ) -> float:
        return tensors[self.cache_scale_name(module_of(module_of(key)), of)].read(context).item()
