"""Lays a source's vision tower out as an mmproj file, to the byte, or says why it cannot be."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gguf import GGUFValueType, LlamaFileType
from pydantic import ValidationError

from cluster.errors import InputError
from workers.containers.base import PlannedFile
from workers.containers.gguf.container import padded_size
from workers.containers.gguf.header import Metadata, Typed, header_parts
from workers.containers.gguf.mmproj import TOWERS
from workers.containers.gguf.mmproj.tower import CHANGES, Tower
from workers.data.text import parse_json_object
from workers.model.model import Model
from workers.model.specs import TensorSpec
from workers.tensors import FLOAT_TYPES, TensorInfo

_FILE_TYPES = {
    "F32": LlamaFileType.ALL_F32,
    "F16": LlamaFileType.MOSTLY_F16,
    "BF16": LlamaFileType.MOSTLY_BF16,
}
_NOT_NORMALIZED = {"image_mean": [0, 0, 0], "image_std": [1, 1, 1]}


@dataclass(frozen=True)
class Projector:
    file: PlannedFile
    sources: dict[str, tuple[TensorSpec, str]]  # By name in the file: the source's tensor, and its change.
    caveat: str | None

    @cached_property
    def held(self) -> set[str]:
        return {spec.name for spec, _ in self.sources.values()}


def _stated(settings: Any) -> dict[str, Any]:
    return (
        {key: value for key, value in settings.items() if value is not None}
        if isinstance(settings, dict)
        else {}
    )


def _processor(model: Model) -> dict[str, Any]:
    """As in transformers, the newer of the two files comes first."""
    newer, older = (
        parse_json_object(model.side_files.get(name, b"{}"), name)
        for name in ("processor_config.json", "preprocessor_config.json")
    )
    if not (settings := _stated(newer.get("image_processor") or older)):
        raise InputError("preprocessor_config.json is missing; copy it from the original model")
    return settings | _NOT_NORMALIZED if settings.get("do_normalize") is False else settings


def _tower(model: Model) -> Tower:
    if not (kind := TOWERS.get(model.model_type)):
        raise InputError(f"those of {', '.join(TOWERS)} can be written, and it is of {model.model_type!r}")
    width = model.description.specs[model.network.head_weight].shape[-1]
    others = {"outer": _stated(model.config), "processor": _processor(model), "text_width": width}
    try:
        tower = kind.model_validate(_stated(model.config.get("vision_config")) | others)
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(
            f"its setting {'.'.join(map(str, fault['loc']))} will not do ({fault['msg']})"
        ) from None
    if reason := tower.refusal():
        raise InputError(reason)
    return tower


def _metadata(tower: Tower, release: str, type_name: str) -> Metadata:
    vision: Metadata = {
        "patch_size": tower.patch_size,
        "embedding_length": tower.hidden_size,
        "feed_forward_length": tower.intermediate_size,
        "block_count": tower.num_hidden_layers,
        "attention.head_count": tower.num_attention_heads,
        "projection_dim": tower.text_width,
        "image_mean": Typed(GGUFValueType.FLOAT32, list(tower.processor.image_mean)),
        "image_std": Typed(GGUFValueType.FLOAT32, list(tower.processor.image_std)),
    }
    return {
        "general.architecture": "clip",
        "general.type": "mmproj",
        "general.name": release,
        "general.file_type": int(_FILE_TYPES[type_name]),
        "clip.has_vision_encoder": True,
        "clip.projector_type": tower.projector_type,
        "clip.use_gelu": True,
        **{f"clip.vision.{key}": value for key, value in (vision | tower.settings()).items()},
    }


def _bare(name: str) -> str:
    """The same whether it is as published, as transformers saves it now, or as a trainer nested it."""
    return re.sub(r"^((model|language_model)\.)+|(?<=vision_tower\.)vision_model\.", "", name)


def lay_out_projector(model: Model, release: str, type_name: str) -> Projector:
    """Raises InputError with a clause that says why the tower cannot be written."""
    tower, held = _tower(model), {_bare(spec.name): spec for spec in model.checkpoint.others}
    table: list[TensorInfo] = []
    sources = {}
    for wanted in tower.tensors():
        if not (spec := held.get(wanted.source)):
            raise InputError(f"it lacks {wanted.source}")
        if spec.shape != wanted.shape:
            raise InputError(
                f"{spec.name} has shape {list(spec.shape)}, where {list(wanted.shape)} is needed"
            )
        if (kind := model.source_type(spec)) not in FLOAT_TYPES:
            raise InputError(f"{spec.name} is {kind}")
        shape = CHANGES[wanted.change](np.broadcast_to(np.float32(0), spec.shape)).shape
        table.append((wanted.name, type_name if wanted.is_matrix else "F32", shape))
        sources[wanted.name] = spec, wanted.change
    header = header_parts(_metadata(tower, release, type_name), table)
    size = sum(map(len, header)) + sum(map(padded_size, table))
    file = PlannedFile(f"mmproj-{release}-{type_name}.gguf", header, tuple(table), size)
    return Projector(file, sources, tower.caveat)
