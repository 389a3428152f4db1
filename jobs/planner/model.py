"""What a source's config, headers and tokenizer say about it, checked against each other."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from cluster.errors import InputError
from jobs.planner.request import Inputs
from jobs.policy.rules import matches_nothing, parse_pattern
from workers.architectures import Unsupported, architecture_of_gguf, language_config, read_architecture
from workers.architectures.base import Architecture
from workers.architectures.by_name import spec_from_gguf_name, specs_from_names
from workers.architectures.checkpoint import Checkpoint, match_gguf, match_safetensors
from workers.architectures.specs import Role, TensorSpec, gguf_stacks, input_groups
from workers.architectures.stacks import unstack_gguf, unstack_safetensors
from workers.containers.gguf.header import GgufHeader, parse_gguf
from workers.containers.safetensors.schemes import SCHEMES
from workers.data.text import parse_json_object
from workers.sources.quantized import Unpacking, unpack_gguf, unpack_safetensors
from workers.sources.source import Source
from workers.tensors import FLOAT_TYPES, TensorEntry
from workers.tokenizer import SourceTokenizer, read_tokenizer
from workers.tokenizer.from_gguf import tokenizer_of_gguf


@dataclass(frozen=True)
class Model:
    source: Source
    files: list[list[TensorEntry]]  # Each weights file's tensors, with experts apart.
    checkpoint: Checkpoint
    packed: dict[str, dict[str, TensorEntry]]  # By the name of each matrix that is quantized already.
    config: dict[str, Any] = field(default_factory=dict)
    header: GgufHeader | None = None  # Of a GGUF source.
    known: Architecture | None = None
    known_tokenizer: SourceTokenizer | None = None
    unknown_because: str = ""

    @property
    def architecture(self) -> Architecture:
        if self.known is None:
            raise Unsupported(self.unknown_because)
        return self.known

    @property
    def tokenizer(self) -> SourceTokenizer:
        if self.known_tokenizer is None:
            raise Unsupported(self.unknown_because)
        return self.known_tokenizer

    @property
    def model_type(self) -> str:
        return str(
            self.header.metadata["general.architecture"] if self.header else self.config.get("model_type")
        )

    @property
    def tensors(self) -> list[TensorSpec]:
        return self.checkpoint.tensors

    @cached_property
    def stacks(self) -> dict[str, list[TensorSpec]]:
        return gguf_stacks(self.tensors)

    @cached_property
    def parameters(self) -> int:
        return sum(math.prod(spec.shape) for spec in self.tensors)

    @cached_property
    def head(self) -> TensorSpec | None:
        """The matrix that makes the logits: the embeddings, if they are tied."""
        by_role = {spec.role: spec for spec in reversed(self.tensors)}
        return by_role.get(Role.HEAD) or by_role.get(Role.EMBEDDING)

    @property
    def ties_head(self) -> bool:
        return bool(language_config(self.config).get("tie_word_embeddings"))

    @cached_property
    def block_count(self) -> int:
        return 1 + max((spec.block or 0 for spec in self.tensors), default=0)

    @cached_property
    def experts(self) -> int:
        return 1 + max((spec.expert or 0 for spec in self.tensors), default=0)

    @cached_property
    def queries_per_key(self) -> int:
        if self.known or not self.header:
            return self.known.queries_per_key if self.known else 1
        heads, keys = (
            self.header.metadata.get(f"{self.model_type}.attention.head_count{s}") for s in ("", "_kv")
        )
        return heads // keys if isinstance(heads, int) and isinstance(keys, int) and keys else 1

    @cached_property
    def dtype(self) -> str:
        """The float type that most of its weights have."""
        sizes = Counter({"BF16": 0})
        for entry in self.checkpoint.entries.values():
            sizes[entry.type] += entry.size if entry.type in FLOAT_TYPES else -1
        return sizes.most_common(1)[0][0]

    @cached_property
    def _input_groups(self) -> dict[str, list[TensorSpec]]:
        groups = input_groups([*self.tensors, *self.checkpoint.others])
        return {spec.name: group for group in groups for spec in group}

    def sharing_input(self, spec: TensorSpec) -> list[TensorSpec]:
        return self._input_groups.get(spec.name, [spec])

    def source_name(self, spec: TensorSpec) -> str:
        return self.checkpoint.entries[spec.name].name

    def source_type(self, spec: TensorSpec) -> str:
        entry = self.checkpoint.entries[spec.name]
        return self.dtype if entry.name in self.packed else entry.type


def entries_by_name(files: list[list[TensorEntry]], model: str) -> dict[str, TensorEntry]:
    entries: dict[str, TensorEntry] = {}
    for entry in (entry for file in files for entry in file):
        if entries.setdefault(entry.name, entry) is not entry:
            raise InputError(f"{model} holds {entry.name} twice. Remove the stale weights file.")
    return entries


def dropped_on_request(names: Mapping[str, object], patterns: tuple[str, ...]) -> dict[str, str]:
    dropped: dict[str, str] = {}
    for pattern in patterns:
        if not (matched := list(filter(parse_pattern(pattern).search, names))):
            raise matches_nothing(
                f"--drop-tensors {pattern}", pattern, names, "It searches the source's names."
            )
        dropped |= dict.fromkeys(matched, "dropped on request")
    return dropped


def _by_names_alone(unpacked: Unpacking, is_gguf: bool) -> Checkpoint:
    entries = unpacked.entries.values()
    specs = [spec_from_gguf_name(entry) for entry in entries] if is_gguf else specs_from_names(entries)
    return Checkpoint(specs, unpacked.entries)


def _from_gguf(model: Model, unpacked: Unpacking) -> Model:
    assert model.header is not None
    metadata, name = model.header.metadata, model.source.id
    try:
        known = architecture_of_gguf(metadata, name, unpacked.entries)
        checkpoint = match_gguf(unpacked.entries, known, name)
        return replace(model, known=known, checkpoint=checkpoint, known_tokenizer=tokenizer_of_gguf(metadata))
    except Unsupported as error:
        return replace(model, unknown_because=str(error))


def _from_safetensors(model: Model, unpacked: Unpacking, inputs: Inputs) -> Model:
    name, recipe = model.source.id, inputs.request.recipe
    try:
        known = read_architecture(model.config, name, unpacked.entries)
    except Unsupported as error:
        return replace(model, unknown_because=str(error))
    model = replace(model, known=known, checkpoint=match_safetensors(unpacked.entries, known, name))
    if odd := next((spec for spec in model.tensors if model.source_type(spec) not in FLOAT_TYPES), None):
        raise InputError(
            f"{model.source_name(odd)} of {name} is {model.source_type(odd)}. "
            f"Give weights in {', '.join(FLOAT_TYPES)}."
        )
    for_gguf = any(variant.type not in SCHEMES for variant in recipe.variants)
    try:
        return replace(model, known_tokenizer=read_tokenizer(side_files(inputs), known.vocab_size, for_gguf))
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def side_files(inputs: Inputs) -> dict[str, bytes]:
    return {name: inputs.contents[blob] for name, blob in inputs.request.source.side_files.items()}


def read_config(inputs: Inputs) -> dict[str, Any]:
    return parse_json_object(side_files(inputs)["config.json"], f"config.json of {inputs.request.source.id}")


def read_model(inputs: Inputs) -> Model:
    """An architecture that we cannot run is not refused here, but by whatever needs to run it."""
    source, recipe = inputs.request.source, inputs.request.recipe
    header = parse_gguf(inputs.contents[source.gguf_metadata], source.id) if source.gguf_metadata else None
    config = {} if header else read_config(inputs)
    stacked = entries_by_name([list(file.tensors) for file in source.weights], source.id)
    files = [
        unstack_gguf(f.tensors) if header else unstack_safetensors(f.tensors, stacked) for f in source.weights
    ]
    entries = entries_by_name(files, source.id)
    dropped = dropped_on_request(entries, recipe.drop_tensors)
    entries = {name: entry for name, entry in entries.items() if name not in dropped}
    if header:
        unpacked = unpack_gguf(entries, source.id, recipe.allow_requantize)
    else:
        declared = config.get("quantization_config") or language_config(config).get("quantization_config")
        if not declared and "hf_quant_config.json" in source.side_files:
            declared = {"quant_method": "modelopt"}
        unpacked = unpack_safetensors(entries, declared, source.id, recipe.allow_requantize)
    model = Model(source, files, _by_names_alone(unpacked, bool(header)), unpacked.parts, config, header)
    try:
        model = _from_gguf(model, unpacked) if header else _from_safetensors(model, unpacked, inputs)
    except InputError as error:
        raise InputError(f"After --drop-tensors: {error}" if dropped else str(error)) from None
    model.checkpoint.dropped.update(dropped | unpacked.dropped)
    return model
