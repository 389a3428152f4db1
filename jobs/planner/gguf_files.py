"""Lays a variant's tensors out in GGUF files, to the byte."""

from collections.abc import Sequence
from dataclasses import dataclass

from gguf import GGUFValueType

from jobs.planner.model import Model
from workers.containers.gguf_header import Metadata, TensorInfo, Typed, pack_header, padding
from workers.tensors import stored_bytes


@dataclass(frozen=True)
class PlannedFile:
    name: str
    header: bytes
    tensors: tuple[str, ...]
    size: int


def model_metadata(model: Model, name: str, file_type: int) -> Metadata:
    architecture = model.architecture
    settings = {
        "block_count": architecture.block_count,
        "context_length": architecture.context_length,
        "embedding_length": architecture.width,
        **architecture.gguf_settings(),
    }
    return {
        "general.architecture": architecture.gguf_name,
        "general.type": "model",
        "general.name": name,
        "general.file_type": file_type,
        "general.quantization_version": 2,
        **{f"{architecture.gguf_name}.{key}": value for key, value in settings.items()},
        **model.tokenizer.gguf_metadata,
    }


def _padded_size(tensor: TensorInfo) -> int:
    size = stored_bytes(*tensor[1:])
    return size + padding(size)


def plan_files(
    stem: str, metadata: Metadata, tensors: Sequence[TensorInfo], split_size: int
) -> list[PlannedFile]:
    """Tensors are never cut, so one that is larger than `split_size` gets a part to itself."""
    parts: list[list[TensorInfo]] = [[]]
    filled = 0
    for tensor in tensors:
        if parts[-1] and filled + _padded_size(tensor) > split_size:
            parts.append([])
            filled = 0
        parts[-1].append(tensor)
        filled += _padded_size(tensor)
    files = []
    for index, part in enumerate(parts):
        name, fields = f"{stem}.gguf", metadata
        if len(parts) > 1:
            name = f"{stem}-{index + 1:05}-of-{len(parts):05}.gguf"
            fields = (metadata if index == 0 else {}) | {
                "split.no": Typed(GGUFValueType.UINT16, index),
                "split.count": Typed(GGUFValueType.UINT16, len(parts)),
                "split.tensors.count": Typed(GGUFValueType.INT32, len(tensors)),
            }
        header = pack_header(fields, part)
        size = len(header) + sum(map(_padded_size, part))
        files.append(PlannedFile(name, header, tuple(tensor[0] for tensor in part), size))
    return files
