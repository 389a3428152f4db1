"""The files of a checkpoint's folder: shards, their index, and what is carried over from the source."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from workers.containers.base import PlannedFile
from workers.containers.safetensors.header import INDEX, pack_safetensors_header, widest_first
from workers.containers.safetensors.text_only import PROCESSOR_FILES
from workers.data.text import decode_text
from workers.tensors import TensorInfo, stored_bytes

MODELOPT_FILE = "hf_quant_config.json"


def json_file(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def entry_size(tensor: TensorInfo) -> int:
    return stored_bytes(*tensor[1:])


def shard(name: str, tensors: Sequence[TensorInfo]) -> PlannedFile:
    header = pack_safetensors_header(table := widest_first(tensors))
    return PlannedFile(name, (header,), tuple(table), len(header) + sum(map(entry_size, table)))


def index_file(files: Sequence[PlannedFile]) -> dict[str, bytes]:
    if [file.name for file in files] == ["model.safetensors"]:
        return {}
    total = sum(entry_size(tensor) for file in files for tensor in file.table)
    weight_map = dict(sorted((tensor[0], file.name) for file in files for tensor in file.table))
    return {INDEX: json_file({"metadata": {"total_size": total}, "weight_map": weight_map})}


def carried_files(side_files: Mapping[str, bytes], *, with_processor: bool) -> dict[str, bytes]:
    """transformers cannot read a byte order mark, so text is saved cleanly. A clean file keeps its bytes."""
    rewritten = ("config.json", INDEX, MODELOPT_FILE, *(() if with_processor else PROCESSOR_FILES))
    return {
        name: decode_text(data, name).encode() if name.endswith((".json", ".jinja")) else data
        for name, data in side_files.items()
        if name not in rewritten
    }
