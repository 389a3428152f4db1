"""Lays a variant's tensors out in GGUF files, to the byte."""

from collections.abc import Mapping, Sequence

from gguf import GGUFValueType

from cluster.errors import InputError
from jobs.planner.methods import Methods
from jobs.planner.model import Model
from jobs.planner.request import Request
from jobs.planner.variants import PlannedFile, PlannedVariant, into_parts
from jobs.policy.rules import Choice
from workers.architectures.checkpoint import no_place_for
from workers.architectures.rope import ROPE_DIVISORS
from workers.architectures.specs import Part, TensorSpec
from workers.containers.gguf.header import Metadata, Typed, pack_header, padding
from workers.tensors import TensorInfo, stored_bytes

# These describe the source's own file.
_NOT_CARRIED = ("split.", "quantize.", "general.alignment", "general.tensor_extra.", ROPE_DIVISORS)


def scale_names(name: str) -> list[str]:
    return [f"{name.removesuffix('.weight')}.{suffix}" for suffix in ("scale", "input_scale")]


def stacked_shape(stack: Sequence[TensorSpec]) -> tuple[int, ...]:
    return stack[0].shape if stack[0].expert is None else (len(stack), *stack[0].shape)


def computed_tensors(model: Model) -> dict[str, tuple[float, ...]]:
    return model.known.computed_tensors() if model.known else {}


def model_metadata(model: Model, name: str, file_type: int) -> Metadata:
    ours: Metadata = {"general.file_type": file_type, "general.quantization_version": 2}
    if model.header:
        declared = f"{model.model_type}.nextn_predict_layers"
        if model.known and declared in model.header.fields:  # Its tensors may be absent, or dropped.
            ours[f"{model.model_type}.block_count"] = model.block_count
            ours[declared] = model.block_count - model.known.block_count
        return {key: v for key, v in model.header.fields.items() if not key.startswith(_NOT_CARRIED)} | ours
    architecture = model.architecture
    return {
        "general.architecture": architecture.gguf_name,
        "general.type": "model",
        "general.name": name,
        **ours,
        **{f"{architecture.gguf_name}.{key}": value for key, value in architecture.gguf_settings().items()},
        **model.tokenizer.gguf_metadata,
    }


def check_convertible(model: Model) -> None:
    if model.header:
        return
    if reason := model.architecture.gguf_refusal:
        raise InputError(
            f"llama.cpp would run {model.source.id} wrongly: {reason}. Make a safetensors variant."
        )
    if lost := [spec.name for spec in model.checkpoint.others if spec.part != Part.TOWER]:
        raise no_place_for(lost, model.source.id, model.model_type)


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
        header = pack_header(fields, part)
        files.append(PlannedFile(name, header, tuple(part), len(header) + sum(map(padded_size, part))))
    return files


def table_lines(stack: Sequence[TensorSpec], choice: Choice) -> list[TensorInfo]:
    scales = scale_names(stack[0].gguf) if choice.is_scaled else []
    return [
        (stack[0].gguf, choice.type, stacked_shape(stack)),
        *((name, "F32", (len(stack),)) for name in scales),
    ]


def lay_out_gguf(
    request: Request, methods: Methods, choices: Mapping[str, Choice], file_type: int
) -> PlannedVariant:
    """`choices` are by GGUF name."""
    model, variant = methods.model, methods.variant
    groups: list[list[TensorInfo]] = [
        [(name, "F32", (len(v),))] for name, v in computed_tensors(model).items()
    ]
    groups += [table_lines(stack, choices[name]) for name, stack in model.stacks.items()]
    parts = into_parts(groups, padded_size, request.recipe.split_size)
    files = _plan_files(
        f"{request.name}-{variant.label}", model_metadata(model, request.name, file_type), parts
    )
    tensors = [methods.plan(spec, spec.in_gguf, choices[spec.gguf]) for spec in model.tensors]
    bits = 8 * sum(stored_bytes(*info[1:]) for part in parts for info in part) / model.parameters
    towers = {spec.name: "a GGUF holds no tower; attach an mmproj file" for spec in model.checkpoint.others}
    return PlannedVariant(variant, tensors, files, bits, folds=methods.folds(tensors), dropped=towers)
