"""Lays a variant's tensors out in GGUF files, to the byte, and reads them back."""

from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from gguf import GGUFValueType

from cluster.errors import InputError
from cluster.outputs import Context
from workers.containers.base import Container, Filling, Layout, Naming, PlannedFile, TensorMap, TensorType
from workers.containers.gguf.families import FAMILIES
from workers.containers.gguf.header import (
    Metadata,
    Typed,
    header_parts,
    pack_value,
    padding,
    read_gguf_header,
)
from workers.containers.gguf.names import family_of, gguf_slots
from workers.containers.gguf.rope import ROPE_DIVISORS
from workers.containers.gguf.tokenizer import tokenizer_metadata, tokenizer_warnings
from workers.model.checkpoint import no_place_for
from workers.model.model import Model
from workers.model.network import Unsupported
from workers.model.specs import Part
from workers.tensors import (
    ELEMENT_BYTES,
    ReadRange,
    StoredTensor,
    TensorEntry,
    TensorInfo,
    decode,
    decode_with_gguf,
    into_parts,
    stored_bytes,
)

if TYPE_CHECKING:
    import torch

# These describe the source's own file.
_NOT_CARRIED = ("split.", "quantize.", "general.alignment", "general.tensor_extra.", ROPE_DIVISORS)
_CHECKED_ROWS = 64


def scale_names(name: str) -> list[str]:
    return [f"{name.removesuffix('.weight')}.{suffix}" for suffix in ("scale", "input_scale")]


def computed_tensors(model: Model) -> dict[str, tuple[float, ...]]:
    if not (family := family_of(model)):
        return {}
    return {ROPE_DIVISORS: stated} if (stated := model.network.rope_divisors) else family.computed_tensors()


def stated_settings(model: Model) -> tuple[str, dict[str, Any]]:
    """The architecture, and what a header says of it, without that prefix."""
    if model.header:
        name, stated = model.model_type, model.header.metadata
        return name, {key.removeprefix(f"{name}."): value for key, value in stated.items()}
    family = family_of(model)
    assert family is not None
    return family.name, {key: v.value if isinstance(v, Typed) else v for key, v in family.settings().items()}


@lru_cache(maxsize=1)
def _source_fields(model: Model) -> Metadata:
    """Packed once, since a vocabulary is megabytes and every variant has the same."""
    fields = model.header.fields if model.header else tokenizer_metadata(model.tokenizer)
    return {key: pack_value(value) for key, value in fields.items() if not key.startswith(_NOT_CARRIED)}


def model_metadata(tensor_map: TensorMap, naming: Naming) -> Metadata:
    ours: Metadata = {"general.file_type": naming.file_type, "general.quantization_version": 2}
    model = tensor_map.model
    family = family_of(model)
    if model.header:
        metadata = _source_fields(model) | ours
    else:
        assert family is not None
        metadata = {
            "general.architecture": family.name,
            "general.type": "model",
            "general.name": naming.release,
        }
        metadata |= ours | {f"{family.name}.{key}": value for key, value in family.settings().items()}
        metadata |= _source_fields(model)
    # An MTP layer counts as a block. A source may declare one whose tensors are absent, or dropped.
    predicting = int(any(stack[0].spec.part == Part.PREDICTION for stack in tensor_map.stacks.values()))
    if family and (predicting or f"{family.name}.nextn_predict_layers" in metadata):
        metadata[f"{family.name}.block_count"] = model.network.block_count + predicting
        metadata[f"{family.name}.nextn_predict_layers"] = predicting
    return metadata


def padded_size(tensor: TensorInfo) -> int:
    size = stored_bytes(*tensor[1:])
    return size + padding(size)


def _plan_files(stem: str, metadata: Metadata, parts: list[list[TensorInfo]]) -> list[PlannedFile]:
    files = []
    for index, part in enumerate(parts):
        name, fields = f"{stem}.gguf", metadata
        if len(parts) > 1:
            name = f"{stem}-{index + 1:05}-of-{len(parts):05}.gguf"
            fields = (metadata if index == 0 else {}) | {
                "split.no": Typed(GGUFValueType.UINT16, index),
                "split.count": Typed(GGUFValueType.UINT16, len(parts)),
                "split.tensors.count": Typed(GGUFValueType.INT32, sum(map(len, parts))),
            }
        header = header_parts(fields, part)
        size = sum(map(len, header)) + sum(map(padded_size, part))
        files.append(PlannedFile(name, header, tuple(part), size))
    return files


def _tensor_scale(tensors: Mapping[str, StoredTensor], key: str, context: Context) -> float:
    name, _, expert = key.removesuffix("]").partition("[")
    scales = tensors.get(scale_names(name)[0]) if name.endswith(".weight") else None
    return float(scales.read(context).ravel()[int(expert or 0)]) if scales else 1


def _decoders_agree(tensor: StoredTensor, context: Context) -> bool:
    """Our decoder is our encoder's twin, so someone else's checks it on some rows."""
    columns = tensor.shape[-1]
    sample = context.blobs.get(tensor.pieces[-1])[: stored_bytes(tensor.type, (_CHECKED_ROWS, columns))]
    ours, theirs = (each(sample, tensor.type, columns) for each in (decode, decode_with_gguf))
    return np.array_equal(ours, theirs, equal_nan=True)


class Gguf(Container):
    name: str = "gguf"
    runtime = "llama.cpp"
    decoder = "a reader that is tested against the gguf package"
    recipe_keys = ("mmproj", "pure")
    rounds_inputs = True

    def map_tensors(self, model: Model, *, text_only: bool = True) -> TensorMap:
        if model.header:
            return TensorMap(model, gguf_slots(model))
        if isinstance(model.runnable, Unsupported):
            raise model.runnable
        if not (family := family_of(model)):
            raise InputError(
                f"The architecture of {model.source.id}, {model.model_type!r}, is not supported in GGUF. "
                f"These are: {', '.join(sorted(FAMILIES))}. Make a safetensors variant, such as W4A16."
            )
        if reason := family.refusal():
            raise InputError(
                f"llama.cpp would run {model.source.id} wrongly: {reason}. Make a safetensors variant."
            )
        slots, everything = gguf_slots(model), [*model.tensors, *model.checkpoint.others]
        why: dict[Part | None, str] = {
            Part.TOWER: "a GGUF holds no tower, and no mmproj file was made of it",
            Part.UNUSED: "the model does not use it",
        }
        if not any(slot.spec.part == Part.PREDICTION for slot in slots.values()):
            why[Part.PREDICTION] = "llama.cpp runs this family without its MTP layer"
        rest = [spec for spec in everything if spec.name not in slots]
        if lost := [spec.name for spec in rest if spec.part not in why]:
            raise no_place_for(lost, model.source.id, model.model_type)
        dropped = {spec.name: why[spec.part] for spec in rest}
        return TensorMap(model, slots, dropped, [*tokenizer_warnings(model.tokenizer), *family.warnings()])

    def lay_out(self, tensor_map: TensorMap, types: Mapping[str, TensorType], naming: Naming) -> Layout:
        contents: dict[str, Filling | tuple[float, ...]] = dict(
            computed := computed_tensors(tensor_map.model)
        )
        groups: list[list[TensorInfo]] = [[(name, "F32", (len(v),))] for name, v in computed.items()]
        extras, sizes = {group[0]: "computed from the config" for group in groups}, {}
        for name, stack in tensor_map.stacks.items():
            groups.append([(name, types[name].type, tensor_map.shape(name))])
            sizes[name] = stored_bytes(*groups[-1][0][1:])
            contents[name] = Filling("rows", name)
            if types[name].is_scaled:
                scale, input_scale = scale_names(name)
                contents[scale] = Filling("multiplier", name)
                contents[input_scale] = (1.0,) * len(stack)  # llama.cpp loads it and never reads it.
                groups[-1] += [(each, "F32", (len(stack),)) for each in (scale, input_scale)]
                extras |= dict.fromkeys(groups[-1][1:], "tensor scale")
        parts = into_parts(groups, padded_size, naming.split_size)
        files = _plan_files(f"{naming.release}-{naming.variant}", model_metadata(tensor_map, naming), parts)
        return Layout(files, contents, sizes, extras)

    def read_header(self, read: ReadRange, size: int, where: str) -> list[TensorEntry]:
        return read_gguf_header(read, size, where).tensors

    def decode(self, tensors: Mapping[str, StoredTensor], key: str, context: Context) -> Iterator[np.ndarray]:
        scale = _tensor_scale(tensors, key, context)
        return (rows if scale == 1 else rows * scale for rows in tensors[key].read_pieces(context))

    def decode_on(
        self, device: "torch.device", tensors: Mapping[str, StoredTensor], key: str, context: Context
    ) -> Iterator["torch.Tensor"]:
        scale = _tensor_scale(tensors, key, context)
        return (rows if scale == 1 else rows * scale for rows in tensors[key].pieces_on(device, context))

    def problems(
        self, added: Iterable[str], tensors: Mapping[str, StoredTensor], context: Context
    ) -> Iterator[str]:
        for name in {(tensor.type, tensor.shape): name for name, tensor in tensors.items()}.values():
            if tensors[name].type not in ELEMENT_BYTES and not _decoders_agree(tensors[name], context):
                yield f"the gguf package decodes {name} otherwise than quantfleet does"
        for name in sorted(added):
            stem, _, suffix = name.rpartition(".")
            weight = tensors.get(f"{stem}.weight") or tensors.get(f"{stem}.weight[0]")
            takes_none = weight and (weight.type != "NVFP4" or stem == "token_embd")
            if suffix in ("scale", "input_scale") and takes_none:
                yield f"{name} is a scale for a tensor that takes none"
