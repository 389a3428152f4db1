"""What a source's config, headers and tokenizer say about it, checked against each other."""

import math
from dataclasses import dataclass
from functools import cached_property

from cluster.errors import InputError
from jobs.planner.request import Inputs
from workers.architectures import read_architecture
from workers.architectures.base import Architecture, TensorSpec
from workers.architectures.checkpoint import Checkpoint, match_checkpoint
from workers.data.text import parse_json_object
from workers.sources.source import Source
from workers.tokenizer import SourceTokenizer, read_tokenizer


@dataclass(frozen=True)
class Model:
    source: Source
    architecture: Architecture
    checkpoint: Checkpoint
    tokenizer: SourceTokenizer

    @cached_property
    def tensors(self) -> list[TensorSpec]:
        return self.architecture.tensors()

    @cached_property
    def parameters(self) -> int:
        return sum(math.prod(spec.shape) for spec in self.tensors)


def read_model(inputs: Inputs) -> Model:
    source = inputs.request.source
    files = {name: inputs.contents[blob] for name, blob in source.side_files.items()}
    architecture = read_architecture(
        parse_json_object(files["config.json"], f"config.json of {source.id}"), source.id
    )
    checkpoint = match_checkpoint(source, architecture)
    try:
        tokenizer = read_tokenizer(files, architecture.vocab_size)
    except InputError as error:
        raise InputError(f"{source.id}: {error}") from None
    return Model(source, architecture, checkpoint, tokenizer)
